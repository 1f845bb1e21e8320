//! Small crates that show what counts as an import cycle.

use std::path::Path;

use crate::{cycles, modules::Crate};

fn cycles_in(files: &[(&str, &str)]) -> Vec<String> {
    let read = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string());
    cycles::describe(&Crate::read(Path::new("lib.rs"), &read).edges())
}

/// Whether there is a cycle if `b` is written so. The module `a` depends on `b`.
fn closes_a_cycle(b: &str) -> bool {
    let root = "mod a; mod b; mod c; pub use a::{A, A as Alias}; pub use c::*;";
    let a =
        "pub struct A(crate::b::B); pub trait T {} pub fn a() {} pub const N: u8 = 0; pub mod deep { pub struct D; }
             macro_rules! m { () => {} } pub(crate) use m;";
    let c = "pub use crate::a::N; pub struct C;";
    !cycles_in(&[("lib.rs", root), ("a.rs", a), ("b/mod.rs", &format!("pub struct B; {b}")), ("c.rs", c)]).is_empty()
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    for b in [
        "use crate::a::A; fn f(_: A) {}",
        "use super::{c::C, a::{self, deep}}; fn f() { a::a() }",
        "use crate::a::A as Other; type X = Vec<Other>;",
        "use crate::a::*; fn f() { a() }",
        "use super::*; fn f(_: A) {}",
        "use crate::a::T as _;",
        "use crate::a as other; fn f() { self::other::a() }",
        "pub use crate::a::A; fn f(_: A) {}",
        "fn f() { use crate::a::a; a() }",
        "fn f() { crate::a::A::new() }",
        "fn f(_: crate::a::deep::D) {}",
        "fn f(_: crate::A) {}",
        "fn f(_: super::Alias) {}",
        "fn f() { match 0 { crate::N => {} } }",
        "fn f() { crate::a::m!() }",
        "fn f() { assert!(g(0..crate::a::N)) }",
        "use crate::a::*; fn f() { println!(\"{N:?}\") }",
        "macro_rules! n { () => { $crate::a::a() } }",
        "#[arg(default_value_t = crate::a::N)] struct S;",
        "#[serde(default = \"crate::a::a\")] struct S;",
        "impl crate::a::T for B {}",
        "impl crate::A {}",
        "mod inner { mod most { fn f() { super::super::super::a::a() } } }",
        "#[cfg(not(test))] fn f(_: crate::A) {}",
        "#[cfg(any(test, unix))] fn f(_: crate::A) {}",
    ] {
        assert!(closes_a_cycle(b), "{b}");
    }
}

#[test]
fn tests_comments_and_namesakes_are_no_cycle() {
    for b in [
        "/// See [`crate::a::A`].\nfn f() { g(\"crate::a::A\") } // crate::a::A",
        "#[cfg(test)] mod tests { fn f(_: crate::A) {} }",
        "#[cfg(test)] mod in_a_file_that_is_not_read;",
        "#[cfg(all(test, unix))] use crate::a::T;",
        "impl B { #[cfg(test)] fn f(_: crate::A) {} }",
        "fn f(_: crate::C) {}",
        "use other_crate::a; fn f(_: a::A) {}",
        "use crate::a::*; struct A; fn f(_: A) { g!(x.a(), S { a: 1 }) }",
        "pub use crate::a::A;",
    ] {
        assert!(!closes_a_cycle(b), "{b}");
    }
}

#[test]
fn a_cycle_at_any_depth_is_shown_with_its_files_and_items() {
    let files = [
        ("lib.rs", "mod p;"),
        ("p.rs", "mod top; mod x; mod y; #[path = \"other.rs\"] mod z; mod leaf { pub struct L; }"),
        ("p/top.rs", "struct Top(super::x::X);"),
        ("p/x.rs", "pub struct X(super::y::Y, super::leaf::L);"),
        ("p/y/mod.rs", "mod inner; pub use inner::Y;"),
        ("p/y/inner.rs", "pub struct Y(crate::p::z::Z);"),
        ("other.rs", "pub struct Z(super::x::X);"),
    ];
    let expected = "crate::p::x -> crate::p::y: Y in p/x.rs\n\
                    crate::p::y -> crate::p::z: Z in p/y/inner.rs\n\
                    crate::p::z -> crate::p::x: X in other.rs\n";
    assert_eq!(cycles_in(&files), [expected]);
}

#[test]
fn a_parents_own_items_are_a_node() {
    let count = |parent: &str, child: &str| cycles_in(&[("lib.rs", parent), ("child.rs", child)]).len();
    let holds_child = "mod child; pub struct P(child::C);";
    assert_eq!(count(holds_child, "pub struct C;"), 0);
    assert_eq!(count(holds_child, "pub struct C(super::P);"), 1);
    assert_eq!(count("mod child; pub use child::C; pub struct P;", "pub struct C(super::P);"), 0);
    assert_eq!(count("mod child; pub use child::child; fn f() { child() }", "pub fn child() { super::f() }"), 1);

    // The parent's methods are the parent's code, wherever below it they are written.
    assert_eq!(count(holds_child, "use super::P; pub struct C; impl P { fn f(_: C) -> P {} }"), 0);
    assert_eq!(count(holds_child, "use super::P; pub struct C; impl Clone for P {}"), 1);
    assert_eq!(count("mod child; pub struct P;", "use super::P; fn g(_: &P) {} impl P { fn f(&self) { g(self) } }"), 1);
}
