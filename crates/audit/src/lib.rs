//! What servalctl exposure, diff and test find, worked out without I/O.

#![forbid(unsafe_code)]
