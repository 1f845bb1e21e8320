//! Counting connections, with real packets between network namespaces.

mod cost;
mod floods;
mod kinds;
pub mod scene;
mod streams;
mod table;
mod unit;
