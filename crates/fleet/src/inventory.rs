//! Which hosts the controller has seen connected, and since when each of the others has been gone.
//!
//! The records lie in a fixed number of ConfigMaps. So a fleet that drops at once costs that many writes, and none of
//! them reaches Typha, as a write to a host's ServiceAccount or HostEndpoint would.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, ObjectKey},
    object::{config_text, text_map},
};
use serval_plan::names;

/// With 100,000 hosts and names of 63 characters, each takes half of a ConfigMap's limit. With names of 253, there is
/// room for 50,000.
pub const PAGES: usize = 16;
const VERSION: &str = "1";

/// In JSON, `null` or the time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum LastSeen {
    Connected,
    /// In seconds since 1970.
    GoneSince(i64),
}

/// By host.
pub type InventoryPage = BTreeMap<String, LastSeen>;

pub fn page_name(page: usize) -> String {
    format!("serval-inventory-{page}")
}

fn key(page: usize) -> ObjectKey {
    kinds::CONFIG_MAP.within(names::SYSTEM_NAMESPACE, &page_name(page))
}

/// The page on which a host's record is written. A reader takes a record from any page.
pub fn page_of(host: &str) -> usize {
    host.bytes().fold(0usize, |hash, byte| (hash * 31 + usize::from(byte)) % 65_521) % PAGES
}

/// Every page, in order. One that has never been written is empty.
pub async fn load(api: &Api) -> Result<Vec<InventoryPage>> {
    let read = async |page| {
        let Some(stored) = api.get::<ConfigMap>(&key(page)).await? else { return Ok(InventoryPage::new()) };
        parse(&stored).with_context(|| format!("cannot read {}", key(page)))
    };
    try_join_all((0..PAGES).map(read)).await
}

pub fn parse(stored: &ConfigMap) -> Result<InventoryPage> {
    let version = config_text(stored, "version").unwrap_or_default();
    ensure!(version == VERSION, "it has the version {version:?}, and not {VERSION}; deleting it loses only its times");
    Ok(serde_json::from_str(config_text(stored, "hosts").unwrap_or_default())?)
}

pub async fn store(api: &Api, page: usize, records: &InventoryPage) -> Result<()> {
    let data = text_map([("version", VERSION), ("hosts", &serde_json::to_string(records)?)]);
    api.write(Verb::Apply, &key(page), &key(page).object(&ConfigMap { data, ..Default::default() })).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbered_names_spread_over_the_pages() {
        let mut sizes = [0; PAGES];
        for number in 0..10_000 {
            sizes[page_of(&format!("web-{number:05}.example.com"))] += 1;
        }
        assert!(sizes.iter().all(|size| (500..750).contains(size)), "{sizes:?}");
    }
}
