//! The agent serves Felix, keeps its stored copy, diagnoses its host, and installs from its packages.

mod doctor;
mod packages;
mod relay;
mod stored;
