//! A set of labels, and how an endpoint inherits more from its profiles.

use std::{cmp::Ordering, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, MapAccess, Visitor},
};

/// Names with their values, in two allocations however many there are.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Labels {
    text: Box<str>,
    /// Where each name starts, where its value starts and where that ends, in the order of the names. The labels come
    /// from one value, whose limit keeps every offset within 32 bits.
    bounds: Box<[[u32; 3]]>,
}

impl Labels {
    pub fn get(&self, name: &str) -> Option<&str> {
        let at = self.bounds.binary_search_by(|bounds| self.name(bounds).cmp(name.as_bytes())).ok()?;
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

    pub fn len(&self) -> usize {
        self.bounds.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bounds.is_empty()
    }

    pub fn heap_bytes(&self) -> usize {
        self.text.len() + size_of_val(&*self.bounds)
    }

    /// The names that only one of the two has, or for which they have different values.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let mut names = Vec::new();
        let (mut ours, mut theirs) = (self.iter().peekable(), other.iter().peekable());
        while let (Some(&(name, value)), Some(&(other_name, other_value))) = (ours.peek(), theirs.peek()) {
            let order = name.cmp(other_name);
            if order != Ordering::Equal || value != other_value {
                names.push(if order.is_le() { name } else { other_name });
            }
            ours.next_if(|_| order.is_le());
            theirs.next_if(|_| order.is_ge());
        }
        names.extend(ours.chain(theirs).map(|(name, _)| name));
        names
    }

    fn name(&self, bounds: &[u32; 3]) -> &[u8] {
        &self.text.as_bytes()[bounds[0] as usize..bounds[1] as usize]
    }

    fn pair(&self, bounds: &[u32; 3]) -> (&str, &str) {
        let [name, value, end] = bounds.map(|at| at as usize);
        (&self.text[name..value], &self.text[value..end])
    }
}

/// Of two values for one name, the last counts.
impl<'a> FromIterator<(&'a str, &'a str)> for Labels {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        pairs.reverse();
        pairs.sort_by_key(|(name, _)| *name);
        pairs.dedup_by_key(|(name, _)| *name);
        let mut text = String::with_capacity(pairs.iter().map(|(name, value)| name.len() + value.len()).sum());
        let append = |(name, value): (&str, &str)| {
            let start = text.len();
            text.push_str(name);
            text.push_str(value);
            [start, start + name.len(), text.len()].map(|at| at as u32)
        };
        let bounds = pairs.into_iter().map(append).collect();
        Self { text: text.into(), bounds }
    }
}

/// It allocates nothing for each label, because one value can have a hundred thousand. Go writes `null` for none.
impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(field: D) -> Result<Self, D::Error> {
        field.deserialize_any(LabelsVisitor)
    }
}

struct LabelsVisitor;

impl<'de> Visitor<'de> for LabelsVisitor {
    type Value = Labels;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of labels")
    }

    fn visit_unit<E>(self) -> Result<Labels, E> {
        Ok(Labels::default())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
        let (mut text, mut bounds) = (String::with_capacity(256), Vec::with_capacity(8));
        while let Some([name, value]) = map.next_key_seed(AppendText(&mut text))? {
            let [_, end] = map.next_value_seed(AppendText(&mut text))?;
            bounds.push([name, value, end]);
        }
        let labels = Labels { text: text.into(), bounds: bounds.into() };
        let is_sorted = labels.bounds.is_sorted_by(|first, second| labels.name(first) < labels.name(second));
        Ok(if is_sorted { labels } else { labels.iter().collect() })
    }
}

/// Reads a string onto the end of another, and gives where it starts and ends there.
struct AppendText<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for AppendText<'_> {
    type Value = [u32; 2];

    fn deserialize<D: Deserializer<'de>>(self, field: D) -> Result<[u32; 2], D::Error> {
        field.deserialize_str(self)
    }
}

impl Visitor<'_> for AppendText<'_> {
    type Value = [u32; 2];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<[u32; 2], E> {
        let start = self.0.len();
        self.0.push_str(text);
        Ok([start as u32, self.0.len() as u32])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs.iter().copied().collect()
    }

    #[test]
    fn own_labels_win_and_then_the_first_profile() {
        let own = labels(&[("é", "own"), ("empty", "")]);
        let profiles = [labels(&[("é", "1"), ("b", "1"), ("empty", "1")]), labels(&[("b", "2"), ("c", "2")])];
        let found = ["é", "empty", "b", "c", "d"].map(|name| own.get_inherited(name, &profiles));
        assert_eq!(found, [Some("own"), Some(""), Some("1"), Some("2"), None]);
    }

    #[test]
    fn the_order_in_a_value_means_nothing_and_the_last_of_two_values_counts() {
        for json in [r#"{"a":"1","b":"2"}"#, r#"{"b":"2","a":"1"}"#, r#"{"a":"0","a":"1","b":"2"}"#] {
            assert_eq!(serde_json::from_str::<Labels>(json).unwrap(), labels(&[("a", "1"), ("b", "2")]), "{json}");
        }
    }

    #[test]
    fn differences_are_the_names_that_came_went_or_changed() {
        let old = labels(&[("a", "1"), ("b", "1"), ("d", "1"), ("e", "1")]);
        let new = labels(&[("b", "1"), ("c", "1"), ("d", "2")]);
        assert_eq!([old.differences(&new), new.differences(&old)], [["a", "c", "d", "e"]; 2]);
    }
}
