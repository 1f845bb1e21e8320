//! Whether a namespaced policy stays in its namespace.
//!
//! Typha spells such a policy's selector as `(SELECTOR) && projectcalico.org/namespace == 'NAME'`, and may add a test of
//! the ServiceAccount in the same way. It joins the texts without parsing the user's, and validates only the result. So
//! `all()) || (all()`, which only Calico's own API server refuses, selects every endpoint, and Felix obeys that.

/// Every pod and namespaced network set has this label. A HostEndpoint has it only if it is given it.
pub const NAMESPACE_LABEL: &str = "projectcalico.org/namespace";

/// What is known so far of a whole selector, or of one pair of parentheses.
#[derive(Clone, Copy)]
struct Parentheses {
    /// They are neither negated nor a part of a test such as `has(a)`.
    is_plain: bool,
    /// Each alternative before the last `||` requires the namespace.
    earlier_confined: bool,
    /// The alternative after it does.
    last_confined: bool,
}

impl Parentheses {
    fn open(is_plain: bool) -> Self {
        Self { is_plain, earlier_confined: true, last_confined: false }
    }

    fn is_confined(self) -> bool {
        self.is_plain && self.earlier_confined && self.last_confined
    }
}

/// False if the selector requires Typha's test for this namespace, or if its quotes or parentheses do not pair up, for
/// which Felix discards its policy.
///
/// It takes one pass and builds nothing, so none of the limits on a selector applies.
pub fn may_select_outside(selector: &str, namespace: &str) -> bool {
    let test = format!("{NAMESPACE_LABEL} == '{namespace}'");
    let mut outer = Vec::new();
    let mut inner = Parentheses::open(true);
    let mut is_at_operand = true;
    let mut rest = selector.as_bytes();
    while let Some((&byte, mut after)) = rest.split_first() {
        match byte {
            b' ' | b'\t' => {}
            b'\'' | b'"' => {
                let Some(end) = memchr::memchr(byte, after) else { return false };
                after = &after[end + 1..];
            }
            b'(' => outer.push(std::mem::replace(&mut inner, Parentheses::open(is_at_operand))),
            b')' => {
                let Some(enclosing) = outer.pop() else { return false };
                inner = Parentheses { last_confined: enclosing.last_confined || inner.is_confined(), ..enclosing };
            }
            b'|' if after.starts_with(b"|") => inner.earlier_confined &= std::mem::take(&mut inner.last_confined),
            _ => inner.last_confined |= is_at_operand && rest.starts_with(test.as_bytes()),
        }
        is_at_operand = matches!(byte, b'(' | b'&' | b'|') || is_at_operand && matches!(byte, b' ' | b'\t');
        rest = after;
    }
    outer.is_empty() && !inner.is_confined()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn escapes(selector: &str) -> bool {
        may_select_outside(&selector.replace('@', "projectcalico.org/namespace == 'a'"), "a")
    }

    #[test]
    fn what_typha_makes_of_a_selector_stays_inside_at_any_size() {
        let (long, deep) = (vec!["has(x)"; 100_000].join(" || "), "(".repeat(100_000) + "all()" + &")".repeat(100_000));
        for user in ["all()", "!@", "x == ') || (' || y in {\"'\"}", "has(x)) && (has(y)", &long, &deep] {
            assert!(!escapes(&format!("({user}) && @")));
            assert!(!escapes(&format!("(({user}) && @) && (pcsa.x == \"1\" || pcsa.x == \"2\")")));
        }
        for selector in ["@", "(@) && has(pcsa.x)", "(@) || (all()) && @", "(all())) || ((all()) && @", "(x == ') && @"]
        {
            assert!(!escapes(selector), "{selector}");
        }
    }

    #[test]
    fn a_selector_that_does_not_require_the_test_may_leave() {
        for selector in [
            "",
            "(all()) || (all()) && @",
            "((all())) || ((all()) && @) && has(pcsa.x)",
            "@ || has(x)",
            "! @",
            "!(@)",
            "x == \"@\"",
            "x@",
            "projectcalico.org/namespace == 'ab'",
        ] {
            assert!(escapes(selector), "{selector}");
        }
    }
}
