//! Which of Calico's two API groups is in use. Both exist while Calico migrates to its v3 CRDs.

use std::{env, path::PathBuf, time::Duration};

use anyhow::Result;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::api::ApiClient;
use crate::files::{self, KubeconfigFile};

const V1: &str = "crd.projectcalico.org/v1";
const V3: &str = "projectcalico.org/v3";

/// For each answer. A boot waits for this.
const PATIENCE: Duration = Duration::from_secs(3);
/// For a migration's end. systemd gives a unit 90 s to start.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    V1,
    /// Both are locked.
    Migrating,
    V3,
}

impl Storage {
    /// A migration locks v1 for good, and unlocks v3 when it has copied everything.
    pub async fn find(api: &ApiClient) -> Result<Self> {
        let information = async |group| {
            let answer = api.get(&format!("/apis/{group}/clusterinformations/default")).await?;
            // A passing failure says nothing about the group. The next request names what else is wrong.
            let has_failed = answer.status.is_server_error() || answer.status == 429;
            if has_failed { Err(answer.failure()) } else { Ok(answer) }
        };
        let v1 = information(V1).await?;
        // The 404 of a kind that is served names the object.
        let is_served = v1.status != 404 || v1.body["details"]["name"] == "default";
        if is_served && v1.body["spec"]["datastoreReady"] != false {
            return Ok(Self::V1);
        }
        Ok(match information(V3).await?.body["spec"]["datastoreReady"].as_bool() {
            Some(true) => Self::V3,
            Some(false) => Self::Migrating,
            None => Self::V1,
        })
    }

    /// The groups to read from. The first that the cluster has counts.
    pub fn groups(self) -> &'static [&'static str] {
        if self == Self::V3 { &[V3] } else { &[V1, V3] }
    }
}

/// From Calico's storage, as Felix reads it.
pub async fn configuration(api: &ApiClient, storage: Storage, name: &str) -> Result<Option<Value>> {
    for group in storage.groups() {
        let answer = api.get(&format!("/apis/{group}/felixconfigurations/{name}")).await?;
        // The 404 of a group that is served names the object.
        if answer.body["details"]["name"] == name || answer.status != 404 {
            return answer.found();
        }
    }
    Ok(None)
}

/// The line of variables for a Felix that is about to start with this process's environment.
///
/// One that reads the API itself picks v1 while both groups exist, and would wait for its lock for ever. It exits when
/// a migration starts, so this runs during the migration, and waits for its end.
pub async fn variable_for_felix() -> Option<String> {
    let kubeconfig = PathBuf::from(env::var_os("KUBECONFIG").filter(|_| env::var_os("K8S_API_ENDPOINT").is_none())?);
    let (api, note) = (ApiClient::load(&kubeconfig).ok()?, KubeconfigFile::MovedToV3.beside(&kubeconfig));
    let (deadline, mut storage) = (Instant::now() + LONGEST_WAIT, None);
    while let Ok(Ok(found)) = timeout(PATIENCE, Storage::find(&api)).await {
        storage = Some(found);
        if found != Storage::Migrating || Instant::now() > deadline {
            break;
        }
        sleep(PATIENCE).await;
    }
    match storage {
        Some(Storage::V1) => _ = std::fs::remove_file(&note),
        Some(Storage::V3) => _ = files::replace(&note, ""),
        _ => {}
    }
    storage.map_or(note.exists(), |storage| storage != Storage::V1).then(|| format!("CALICO_API_GROUP={V3}\n"))
}
