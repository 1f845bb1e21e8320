//! A value in a document of assertions, with its place.

use std::fmt::Display;

use serde_json::Value;
use serval_explain::suggest;
use serval_objects::{FileError, Place, TestDocument};

pub(super) struct AssertionField<'d> {
    document: &'d TestDocument,
    pointer: String,
    /// An item of a list has the list's name.
    name: &'d str,
    pub value: &'d Value,
}

impl<'d> AssertionField<'d> {
    pub fn root(document: &'d TestDocument) -> Self {
        Self { document, pointer: String::new(), name: "PolicyTest", value: &document.value }
    }

    fn child(&self, step: &str, name: &'d str, value: &'d Value) -> Self {
        let pointer = format!("{}/{}", self.pointer, step.replace('~', "~0").replace('/', "~1"));
        Self { document: self.document, pointer, name, value }
    }

    pub fn place(&self) -> Place {
        self.document.place_at(&self.pointer)
    }

    pub fn error(&self, message: impl Display) -> FileError {
        FileError::new(self.place(), format_args!("{}: {message}", self.name))
    }

    /// It must be a map with no fields but these.
    pub fn has_only(&self, known: &[&str]) -> Result<(), FileError> {
        let all = known.join(", ");
        let fields = self.value.as_object().ok_or_else(|| self.error(format_args!("expected a map of {all}")))?;
        let Some((name, value)) = fields.iter().find(|(name, _)| !known.contains(&name.as_str())) else {
            return Ok(());
        };
        let hint = match suggest(name, known.iter().map(ToString::to_string)) {
            none if none.is_empty() => format!("; the fields are {all}"),
            near => near,
        };
        Err(self.child(name, self.name, value).error(format_args!("unknown field {name:?}{hint}")))
    }

    /// A field with no value is there, so that it is refused as empty.
    pub fn get(&self, name: &'d str) -> Option<Self> {
        self.value.get(name).map(|value| self.child(name, name, value))
    }

    pub fn required(&self, name: &'d str) -> Result<Self, FileError> {
        self.get(name).ok_or_else(|| self.error(format_args!("the field {name} is missing")))
    }

    /// There is at least one, and a single item needs no list around it.
    pub fn items(self) -> Result<Vec<Self>, FileError> {
        match self.value {
            Value::Array(items) if !items.is_empty() => {
                Ok(items.iter().enumerate().map(|(at, item)| self.child(&at.to_string(), self.name, item)).collect())
            }
            Value::Array(_) | Value::Null => Err(self.error("it is empty")),
            _ => Ok(vec![self]),
        }
    }

    /// It is not blank. A number counts as its digits.
    pub fn text(&self) -> Result<String, FileError> {
        match self.value {
            Value::String(text) if !text.trim().is_empty() => Ok(text.trim().to_owned()),
            Value::Number(number) => Ok(number.to_string()),
            Value::String(_) | Value::Null => Err(self.error("it is empty")),
            Value::Bool(flag) => Err(self.error(format_args!("YAML reads this word as {flag}, so put it in quotes"))),
            Value::Array(_) | Value::Object(_) => Err(self.error("expected a text")),
        }
    }
}
