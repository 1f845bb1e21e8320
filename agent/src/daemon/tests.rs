//! The files that earlier releases left on a host still open.

use std::{fs, path::Path};

use serval_calico::KeyFormat;
use serval_protocol::message::SyncerType;
use serval_relay::FelixGate;
use tempfile::TempDir;

use super::{felix_settings::SettingsUpdater, gateway::GatewayDialer, policy, running_agent::RunningAgent};
use crate::{
    config::{HostProfile, StoredDirections, keys},
    files::{KubeconfigFile, RuntimeFile, StateDir, StateFile},
    machine::network,
    settings::HostSettings,
};

/// Copies a folder of `tests/data`, with its paths pointing into `to`.
fn unpack(fixture: &str, to: &Path) {
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(fixture)).unwrap() {
        let (file, folder) = (file.unwrap(), to.to_str().unwrap());
        let moved = |text: String| text.replace("/etc/serval", folder).replace("/var/lib/serval", folder).into_bytes();
        let bytes = String::from_utf8(fs::read(file.path()).unwrap()).map_or_else(|error| error.into_bytes(), moved);
        fs::write(to.join(file.file_name()), bytes).unwrap();
    }
}

fn host_of(release: &str) -> (TempDir, HostSettings, StateDir) {
    let folder = TempDir::new().unwrap();
    unpack(release, folder.path());
    let host = HostSettings::within(folder.path());
    let state = StateDir::at(&host).unwrap();
    (folder, host, state)
}

/// Starts as `serval-agent run` does, up to where it would connect.
async fn start(host: &HostSettings, state: &StateDir) -> std::sync::Arc<RunningAgent> {
    let profile = HostProfile::load_whole(&host.kubeconfig).unwrap();
    assert!(keys::load_or_create(state, host.listen.ip()).unwrap().datastore.is_some());
    let gateway = GatewayDialer::new(host.kubeconfig.clone());
    let (agent, mut hubs) = RunningAgent::new(state.clone(), host.clone(), &profile.name(host), gateway);
    SettingsUpdater::start(agent.clone(), profile, None).unwrap();
    policy::restore(&agent.policy, state, &mut hubs[SyncerType::Felix as usize].0).await;
    agent
}

#[tokio::test]
async fn a_felix_that_a_release_started_can_reach_this_agent() {
    for (release, has_copy) in [("50885a7", false), ("6d77dc5", true)] {
        let (_folder, host, state) = host_of(release);
        let read = |file| fs::read_to_string(state.path(file)).unwrap();
        let held_by_felix = || {
            let env = read(StateFile::FelixEnv);
            let way = env.lines().filter(|line| line.starts_with("FELIX_TYPHA") || line.contains("HOSTNAME"));
            let keys = [StateFile::FelixCa, StateFile::FelixCert, StateFile::FelixKey].map(read);
            (Vec::from_iter(way.map(str::to_owned)), keys)
        };
        let before = held_by_felix();
        let agent = start(&host, &state).await;
        assert_eq!(held_by_felix(), before, "{release}");
        assert_eq!(agent.gateway.server().unwrap(), "https://192.0.2.1");
        assert_eq!(state.key_format(), Some(KeyFormat::Modern));
        assert_eq!(*agent.settings_problem.lock(), None);
        assert_eq!(agent.policy.view().is_some(), has_copy, "{release}");
        assert_eq!(agent.policy.wanted().failsafe_inputs.failsafes.servers, [([192, 0, 2, 1], 443).into()]);
    }
}

#[tokio::test]
async fn a_running_felix_gets_the_released_copy_only_if_that_is_what_it_holds() {
    for holds_the_copy in [true, false] {
        let (_folder, host, state) = host_of("6d77dc5");
        unpack("6d77dc5-runtime", state.open_runtime().unwrap());
        let path = state.runtime_path(RuntimeFile::ServedNote);
        let mut note = fs::read(&path).unwrap();
        note[..32].copy_from_slice(network::boot_id().as_bytes());
        // The digest's first byte.
        note[32] ^= u8::from(!holds_the_copy);
        fs::write(path, note).unwrap();
        let env = fs::read_to_string(state.path(StateFile::FelixEnv)).unwrap();

        let agent = start(&host, &state).await;
        assert_eq!(agent.policy.view().is_some(), holds_the_copy);
        assert_eq!(matches!(*agent.policy.gate().borrow(), FelixGate::Behind(_)), !holds_the_copy);
        assert!(env.ends_with(&format!("/settings/{}\n", agent.sessions.fingerprint().unwrap())));
    }
}

#[test]
fn a_host_keeps_its_mode_and_its_last_endpoint() {
    let (_folder, host, state) = host_of("50885a7-legacy");
    let profile = HostProfile::load(&host.kubeconfig).unwrap();
    assert_eq!(profile.mode.direct_typha(&state).unwrap().typha.host, "192.0.2.2");
    let source = profile.mode.policy_source(&host, profile.failsafes.as_ref()).unwrap();
    assert_eq!(source.address, ([192, 0, 2, 2], 5473).into());

    let (_folder, host, _) = host_of("6d77dc5");
    assert_eq!(StoredDirections::load(&host.kubeconfig).fallback("https://192.0.2.1"), Some("https://192.0.2.9"));
}

#[test]
fn leave_knows_the_name_of_every_file_that_a_release_wrote() {
    for release in ["50885a7", "6d77dc5"] {
        let (folder, host, state) = host_of(release);
        let mut named = vec![host.kubeconfig.clone()];
        named.extend(StateFile::ALL.iter().map(|file| state.path(*file)));
        named.extend(KubeconfigFile::ALL.iter().map(|file| file.beside(&host.kubeconfig)));
        for path in fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()) {
            assert!(named.contains(&path), "{}", path.display());
        }
    }
}
