//! Calico's objects as people keep them in files, turned into the keys that Typha would stream.
//!
//! Reading refuses what every version of Calico refuses. What only some versions refuse, and what depends on other
//! objects, is found when the files are laid over a store.
//!
//! ```
//! use serval_objects::ObjectFiles;
//!
//! let text = "apiVersion: projectcalico.org/v3\nkind: Tier\nmetadata: {name: security}\nspec: {order: 100}";
//! let overlay = ObjectFiles::parse("tier.yaml", text)?.alone()?;
//! assert_eq!(overlay.tier("security").unwrap().place.to_string(), "tier.yaml:1");
//! # Ok::<(), serval_objects::FileErrors>(())
//! ```

#![forbid(unsafe_code)]

mod documents;
mod field;
mod files;
mod findings;
mod kinds;
mod kustomization;
mod object;
mod overlay;
mod place;
mod prune;
mod sources;
mod syntax;
mod yaml;

pub use documents::TestDocument;
pub use files::ObjectFiles;
pub use overlay::{ObjectChange, Origin, Overlay};
pub use place::{FileError, FileErrors, Place};
pub use prune::{GROUP_LABEL, PrunedObject, SERVALS_POLICIES};
