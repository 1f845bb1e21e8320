//! `servalctl diff`, from two states of policy to its text and its JSON.

mod edits;
mod flows;
mod reading;
mod rewordings;
mod seeded;
mod shop;
