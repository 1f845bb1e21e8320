//! The operator's own settings for Felix, which beat the agent's.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Result, anyhow, bail, ensure};
use serval_cli::printable;
use serval_files::Files;

use super::failsafes;
use crate::files::{self, StateDir, StateFile};

const MAX_BYTES: usize = 64 * 1024;

#[derive(Debug, Default)]
pub struct Overrides {
    /// By the name in upper case, since Felix ignores case. An empty value leaves the setting to the cluster.
    pub values: BTreeMap<String, (String, String)>,
    /// What is wrong with the file. The values are then those of the last sound one.
    pub problem: Option<String>,
}

impl Overrides {
    pub fn load(kubeconfig: &Path, state: &StateDir) -> Self {
        let path = files::overrides(kubeconfig);
        if !path.exists() {
            let _ = fs::remove_file(state.path(StateFile::LastOverrides));
            return Self::default();
        }
        let read = |path: &Path| Files::default().parse(path, |text| Ok((Self::parse(text)?, text.to_owned())));
        match read(&path) {
            Ok((overrides, text)) => {
                // A disk that cannot be written is reported for felix.env.
                let _ = state.write(StateFile::LastOverrides, &text);
                overrides
            }
            Err(error) => {
                let (last, _) = read(&state.path(StateFile::LastOverrides)).unwrap_or_default();
                Self { problem: Some(format!("{error:#}; the settings from before stay")), ..last }
            }
        }
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
        let mut overrides = Self::default();
        for item in dotenvy::from_read_iter(text.as_bytes()) {
            let (name, value) = item.map_err(|error| match error {
                dotenvy::Error::LineParse(line, _) => {
                    anyhow!("\"{}\" is not NAME=value, with any spaces inside quotes", printable(line.trim()))
                }
                error => error.into(),
            })?;
            let key = name.to_ascii_uppercase();
            let is_felixs = key.starts_with("FELIX_") && !key.contains('.');
            ensure!(
                is_felixs || name == "KUBECONFIG",
                "{name} is neither KUBECONFIG nor one of Felix's FELIX_ variables"
            );
            let is_plain = value.chars().all(|c| c == ' ' || c.is_ascii_graphic());
            ensure!(is_plain, "the value of {name} is not printable ASCII: look for a line break or a curly quote");
            if failsafes::VARIABLES.contains(&key.as_str())
                && let Some(entry) = failsafes::split(&value).iter().find(|entry| !failsafes::is_well_formed(entry))
            {
                bail!(
                    "{entry:?} in {name} is not protocol:port or protocol:network:port, with an IPv6 network in brackets"
                );
            }
            overrides.values.insert(key, (name, value));
        }
        Ok(overrides)
    }

    /// The operator's value, unless it is empty.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_people_type_them() {
        let text = "# A router.\n\nexport FELIX_IpForwarding = \"Enabled\"  # why\nFELIX_HEALTHENABLED=\n";
        let overrides = Overrides::parse(text).unwrap();
        assert_eq!(overrides.value("FELIX_IPFORWARDING"), Some("Enabled"));
        assert!(
            overrides.values.contains_key("FELIX_HEALTHENABLED") && overrides.value("FELIX_HEALTHENABLED").is_none()
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, cause) in [
            ("IPFORWARDING=Enabled", "IPFORWARDING is neither"),
            ("LD_PRELOAD=/tmp/x", "LD_PRELOAD is neither"),
            ("FELIX_IPFORWARDING: Enabled", "is not NAME=value"),
            ("FELIX_FAILSAFEINBOUNDHOSTPORTS=tcp:22,ssh", "\"ssh\" in"),
            ("FELIX_FAILSAFEINBOUNDHOSTPORTS=tcp:2001:db8::/32:22", "in brackets"),
            ("FELIX_LOGPREFIX=\"a\nb\"", "line break"),
            ("FELIX_IPFORWARDING=\u{201c}Enabled\u{201d}", "curly quote"),
            ("FELIX_IPFORWARDING=\u{ff25}nabled", "not printable ASCII"),
        ] {
            let error = Overrides::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
