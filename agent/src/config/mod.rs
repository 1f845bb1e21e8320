//! How this host is set up: its credential, its mode, its failsafes, and Felix's keys and settings.

pub mod backend;
mod certificate;
mod failsafes;
pub mod felix_env;
mod felix_needs;
mod fixed_settings;
pub mod keys;
mod mode;
mod overrides;
pub mod profile;
pub mod rotation;
mod stored_directions;

pub use certificate::DirectTypha;
pub use failsafes::{DNS_PORT, FailsafeInputs, Failsafes, MAX_SERVERS};
pub use felix_env::{FINGERPRINT_LENGTH, FelixEnv, SETTINGS_PREFIX};
pub use felix_needs::StoreSupply;
pub use keys::LoopbackTls;
pub use mode::HostMode;
pub use overrides::Overrides;
pub use profile::{HostProfile, Membership};
pub use stored_directions::StoredDirections;
