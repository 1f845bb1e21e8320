//! A label selector, as `kubectl -l` takes it. Calico hides most labels from the API server, so it is applied here.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::{Expression, SelectorExt};

use super::list;

#[derive(Debug, Clone)]
pub struct LabelSelector(Vec<Expression>);

impl LabelSelector {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut depth = 0;
        let terms = text.split(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth == 0
        });
        let read = |text: &str| {
            let forms = "KEY=VALUE, KEY!=VALUE, KEY, !KEY, KEY in (A,B) or KEY notin (A,B)";
            term(text.trim()).ok_or_else(|| format!("{:?} is none of {forms}", text.trim()))
        };
        terms.map(read).collect::<Result<_, _>>().map(Self)
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|expression| expression.matches(labels))
    }

    /// The same in Calico's language. No key or value needs escaping, since each is valid in a label.
    pub fn in_calicos_words(&self) -> String {
        let set = |values: &BTreeSet<String>| Vec::from_iter(values.iter().map(|it| format!("'{it}'"))).join(", ");
        let terms = self.0.iter().map(|expression| match expression {
            Expression::In(key, values) => format!("{key} in {{{}}}", set(values)),
            Expression::NotIn(key, values) => format!("{key} not in {{{}}}", set(values)),
            Expression::Equal(key, value) => format!("{key} == '{value}'"),
            Expression::NotEqual(key, value) => format!("{key} != '{value}'"),
            Expression::Exists(key) => format!("has({key})"),
            Expression::DoesNotExist(key) => format!("!has({key})"),
        });
        Vec::from_iter(terms).join(" && ")
    }

    /// Whether it looks at the label with this key.
    pub fn tests(&self, key: &str) -> bool {
        self.0.iter().any(|expression| match expression {
            Expression::In(tested, _)
            | Expression::NotIn(tested, _)
            | Expression::Equal(tested, _)
            | Expression::NotEqual(tested, _)
            | Expression::Exists(tested)
            | Expression::DoesNotExist(tested) => tested == key,
        })
    }
}

fn term(text: &str) -> Option<Expression> {
    // Calico's selectors quote their values.
    let pair = |key: &str, value: &str| {
        list::label(&format!("{}={}", key.trim(), value.trim().trim_matches(['\'', '"']))).ok()
    };
    let key = |key: &str| Some(pair(key, "")?.0);
    if let Some((head, values)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        let (name, operator) = head.trim().split_once(' ')?;
        let values: BTreeSet<_> = values.split(',').map(|value| Some(pair(name, value)?.1)).collect::<Option<_>>()?;
        return match operator.trim() {
            "in" => Some(Expression::In(key(name)?, values)),
            "notin" => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, value)) = text.split_once("!=") {
        return pair(name, value).map(|(name, value)| Expression::NotEqual(name, value));
    }
    if let Some((name, value)) = text.split_once("==").or(text.split_once('=')) {
        return pair(name, value).map(|(name, value)| Expression::Equal(name, value));
    }
    match text.strip_prefix('!') {
        Some(name) => key(name).map(Expression::DoesNotExist),
        None => key(text).map(Expression::Exists),
    }
}

#[test]
fn kubectls_forms_select_and_anything_else_is_an_error() {
    let labels = [("role", "db"), ("example.com/zone", "a")].map(|(name, value)| (name.into(), value.into()));
    let labels = BTreeMap::<String, String>::from(labels);
    let matches = |text| {
        let selector = LabelSelector::parse(text)?;
        let calicos = serval_calico::Selector::parse(&selector.in_calicos_words()).unwrap();
        assert_eq!(calicos.matches(|key| labels.get(key).map(String::as_str)), selector.matches(&labels), "{text}");
        Ok::<_, String>(selector.matches(&labels))
    };
    for text in
        ["role=db", "role == 'db'", "role,!x", "x!=y", "x notin (y)", "role in (web, db), example.com/zone notin (b,c)"]
    {
        assert_eq!(matches(text), Ok(true), "{text}");
    }
    for text in ["role=", "role!=db", "role=db,x", "!role", "x in (a)", "role notin (db)"] {
        assert_eq!(matches(text), Ok(false), "{text}");
    }
    // An empty selector would select every host.
    for text in ["", " ", "role=db,", "has(role)", "role == 'db' && x", "role in (a", "a b", "role>1"] {
        assert!(matches(text).is_err(), "{text}");
    }
}
