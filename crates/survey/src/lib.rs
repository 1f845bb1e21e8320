//! A *survey* is one question about the flows of many hosts.
//!
//! Its reader sends a [`SurveyRequest`] to every replica's `GET /flows`. Each replica answers for the hosts that are
//! connected to it, with a stream of [`SurveyFrame`]s, and [`read_survey`] merges those. The crate has no socket or clock.

#![forbid(unsafe_code)]

mod frame;
mod merge;
mod request;

pub use frame::{ConnectedHost, SurveyFrame, SurveyOpening};
pub use merge::{SurveyFailure, read_survey};
pub use request::{BadSurveyRequest, SurveyRequest};
