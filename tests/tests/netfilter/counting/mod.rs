//! Counting connections, with real packets between network namespaces.

mod cost;
mod floods;
mod kinds;
mod scene;
mod streams;
mod table;
mod unit;
