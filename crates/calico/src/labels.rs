//! A set of labels, and how an endpoint inherits more from its profiles.

use std::collections::BTreeMap;

/// Names with their values, in two allocations however many there are.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(from = "Option<BTreeMap<String, String>>")]
pub struct Labels {
    text: Box<str>,
    /// Where each name starts, where its value starts and where that ends, in the order of the names.
    bounds: Box<[[u32; 3]]>,
}

impl Labels {
    pub fn get(&self, name: &str) -> Option<&str> {
        let at = self.bounds.binary_search_by(|bounds| self.pair(bounds).0.cmp(name)).ok()?;
        Some(self.pair(&self.bounds[at]).1)
    }

    /// A label of an endpoint that has these labels of its own. Its own label wins, and then that of the first of its
    /// profiles that has one.
    pub fn get_inherited<'a>(&'a self, name: &str, profiles: impl IntoIterator<Item = &'a Self>) -> Option<&'a str> {
        self.get(name).or_else(|| profiles.into_iter().find_map(|labels| labels.get(name)))
    }

    /// In the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.bounds.iter().map(|bounds| self.pair(bounds))
    }

    fn pair(&self, bounds: &[u32; 3]) -> (&str, &str) {
        let [name, value, end] = bounds.map(|at| at as usize);
        (&self.text[name..value], &self.text[value..end])
    }
}

/// The labels come from one value, whose limit keeps every offset within 32 bits. Go writes `null` for none.
impl From<Option<BTreeMap<String, String>>> for Labels {
    fn from(labels: Option<BTreeMap<String, String>>) -> Self {
        let labels = labels.unwrap_or_default();
        let mut text = String::with_capacity(labels.iter().map(|(name, value)| name.len() + value.len()).sum());
        let append = |(name, value): (&String, &String)| {
            let start = text.len();
            text.push_str(name);
            text.push_str(value);
            [start, start + name.len(), text.len()].map(|at| at as u32)
        };
        let bounds = labels.iter().map(append).collect();
        Self { text: text.into(), bounds }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        Labels::from(Some(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()))
    }

    #[test]
    fn own_labels_win_and_then_the_first_profile() {
        let own = labels(&[("é", "own"), ("empty", "")]);
        let profiles = [labels(&[("é", "1"), ("b", "1"), ("empty", "1")]), labels(&[("b", "2"), ("c", "2")])];
        let found = ["é", "empty", "b", "c", "d"].map(|name| own.get_inherited(name, &profiles));
        assert_eq!(found, [Some("own"), Some(""), Some("1"), Some("2"), None]);
    }
}
