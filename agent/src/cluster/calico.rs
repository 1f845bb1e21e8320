//! Which of Calico's two API groups is in use. Both exist while Calico migrates to its v3 CRDs.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use serde_json::Value;
use serval_calico::api::{CalicoApi, GROUP_VARIABLE, StorageSigns, V1, V3};
use tokio::time::{Instant, sleep, timeout};

use super::api::ApiClient;
use crate::files::{self, KubeconfigFile};

/// For each answer. A boot waits for this.
const PATIENCE: Duration = Duration::from_secs(3);
/// For a migration's end. systemd gives a unit 90 s to start.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A host sees only the two locks. It takes a cluster that shows neither group for one with v1.
pub async fn find(api: &ApiClient) -> Result<CalicoApi> {
    let information = async |group| {
        let answer = api.get(&format!("/apis/{group}/clusterinformations/default")).await?;
        // A passing failure says nothing about the group. The next request names what else is wrong.
        let has_failed = answer.status.is_server_error() || answer.status == 429;
        if has_failed { Err(answer.failure()) } else { Ok(answer) }
    };
    let v1 = information(V1).await?;
    // The 404 of a kind that is served names the object.
    let is_served = v1.status != 404 || v1.body["details"]["name"] == "default";
    let v1_is_open = is_served && v1.body["spec"]["datastoreReady"] != false;
    let v3 = if v1_is_open { None } else { information(V3).await?.body["spec"]["datastoreReady"].as_bool() };
    let is_ready = [Some(v1_is_open), v3];
    let signs = StorageSigns { has_v1: true, has_v3: v3.is_some(), is_ready, ..StorageSigns::default() };
    signs.decide().context("the cluster has no Calico")
}

/// From Calico's storage, as Felix reads it.
pub async fn configuration(api: &ApiClient, storage: CalicoApi, name: &str) -> Result<Option<Value>> {
    // The first group that the cluster has counts.
    for group in [V1, V3].into_iter().skip_while(|group| *group != storage.stored) {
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
    while let Ok(Ok(found)) = timeout(PATIENCE, find(&api)).await {
        storage = Some(found);
        if !found.is_migrating || Instant::now() > deadline {
            break;
        }
        sleep(PATIENCE).await;
    }
    match storage.filter(|found| !found.is_migrating).map(|found| found.stored) {
        Some(V1) => _ = std::fs::remove_file(&note),
        Some(_) => _ = files::replace(&note, ""),
        None => {}
    }
    let uses_v3 = storage.map_or(note.exists(), |found| found.is_migrating || found.stored == V3);
    uses_v3.then(|| format!("{GROUP_VARIABLE}={V3}\n"))
}
