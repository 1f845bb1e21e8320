//! `servalctl exposure`, from Typha's keys to its text and its JSON.

mod exactness;
mod reading;
