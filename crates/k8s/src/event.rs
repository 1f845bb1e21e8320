//! Kubernetes Events, which `kubectl get events` shows.

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};

use crate::kinds::ObjectKey;

/// The API server's limit.
pub const MAX_NOTE_BYTES: usize = 1024;

/// What an Event says.
pub struct EventText<'a> {
    /// `Normal` or `Warning`.
    pub severity: &'a str,
    pub reason: &'a str,
    pub action: &'a str,
    /// It is cut to [`MAX_NOTE_BYTES`].
    pub note: &'a str,
}

impl EventText<'_> {
    /// An Event of this moment about the object at `key`, as the program `reporter` writes it.
    pub fn about(&self, key: &ObjectKey, uid: Option<String>, reporter: &str) -> Event {
        let regarding = ObjectReference {
            api_version: Some(key.kind.api_version.into()),
            kind: Some(key.kind.name.into()),
            namespace: key.namespace.clone(),
            name: Some(key.name.clone()),
            uid,
            ..Default::default()
        };
        Event {
            regarding: Some(regarding),
            type_: Some(self.severity.into()),
            reason: Some(self.reason.into()),
            action: Some(self.action.into()),
            note: Some(self.note[..self.note.floor_char_boundary(MAX_NOTE_BYTES)].into()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(reporter.into()),
            reporting_instance: Some(reporter.into()),
            ..Default::default()
        }
    }
}
