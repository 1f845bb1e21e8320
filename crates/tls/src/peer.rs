//! Who a peer must be, and who it says it is.

use std::fmt;

use x509_parser::prelude::{GeneralName, X509Certificate};

/// Calico's way to name a peer: an exact CN or an exact URI SAN. With both, either will do.
#[derive(Debug, Clone)]
pub struct PeerName {
    common_name: Option<String>,
    uri_san: Option<String>,
}

impl PeerName {
    /// `None` with neither, which would admit everyone that the CA has signed.
    pub fn new(common_name: Option<String>, uri_san: Option<String>) -> Option<Self> {
        (common_name.is_some() || uri_san.is_some()).then_some(Self { common_name, uri_san })
    }

    pub fn common_name(name: &str) -> Self {
        Self { common_name: Some(name.to_owned()), uri_san: None }
    }

    pub(crate) fn matches(&self, leaf: &X509Certificate<'_>) -> bool {
        // Of several, Go takes the last.
        let common_name = leaf.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        common_name.is_some_and(|name| Some(name) == self.common_name.as_deref())
            || sans(leaf).any(|san| matches!(san, GeneralName::URI(uri) if Some(*uri) == self.uri_san.as_deref()))
    }
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let common_name = self.common_name.iter().map(|name| format!("CN {name:?}"));
        let names: Vec<String> = common_name.chain(self.uri_san.iter().map(|uri| format!("URI SAN {uri:?}"))).collect();
        f.write_str(&names.join(" or "))
    }
}

fn sans<'a>(leaf: &'a X509Certificate<'_>) -> impl Iterator<Item = &'a GeneralName<'a>> {
    leaf.subject_alternative_name().ok().flatten().into_iter().flat_map(|names| &names.value.general_names)
}

/// A certificate's names, issuer and dates, bounded and escaped for a log.
pub(crate) fn describe(leaf: &X509Certificate<'_>) -> String {
    let quoted = |text: String| format!("{:?}", text.chars().take(300).collect::<String>());
    let sans: Vec<String> = sans(leaf).take(8).map(ToString::to_string).collect();
    format!(
        "subject {} with SANs {}, issued by {}, valid from {} to {}",
        quoted(leaf.subject().to_string()),
        quoted(sans.join(" ")),
        quoted(leaf.issuer().to_string()),
        leaf.validity().not_before,
        leaf.validity().not_after,
    )
}
