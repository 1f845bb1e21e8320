//! The policy that Felix may be given: from the tunnel, or from the copy on disk, but never older than its firewall.

mod copy_state;
mod copy_writer;
mod feed;
mod last_good;
mod relevance;
mod served_note;
mod state;
mod tunnel_state;

use std::sync::Arc;

pub use copy_writer::CopyWriter;
use serval_relay::{Hub, LocalAudience};
pub use state::{HostPolicy, OwnRules};
use tracing::warn;
pub use tunnel_state::is_refusal;

use self::feed::FelixFeed;
use crate::{
    files::{StateDir, StateFile},
    store::copy,
};

/// Starts `hub` from the copy on disk, if there is a sound one. The hub must pass its reports to [`HostPolicy::record`].
pub async fn restore(policy: &Arc<HostPolicy>, state: &StateDir, hub: &mut Hub<LocalAudience>) -> CopyWriter {
    if let Some((digest, evidence)) = policy.noted {
        hub.publisher.succeed(digest, evidence);
    }
    let path = state.path(StateFile::StoredCopy);
    let mut stored = copy::read_for(state, &policy.host);
    let kept = stored.iter_mut().flatten().flat_map(|stored| std::mem::take(&mut stored.kept)).collect();
    hub.set_editor(FelixFeed::new(policy.clone(), state.clone(), kept));
    let restored = match stored {
        Ok(Some(stored)) => policy.restore_from(stored, hub).await,
        other => other.map(drop),
    };
    if let Err(error) = restored {
        policy.progress().damage = Some(format!("the stored copy {} is unusable: {error:#}", path.display()));
        warn!("{}", policy.why_none());
    }
    CopyWriter::new(policy.clone(), path)
}
