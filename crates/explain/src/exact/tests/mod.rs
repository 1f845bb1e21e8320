mod algebra;
mod cases;
mod generator;
mod seeded;

use crate::HostFacts;
