//! What hosts make of real connections.

mod application;
mod logs;
mod seeded;
