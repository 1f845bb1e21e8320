//! Declares what a test needs. Rust's test runner cannot ignore a test once it has started, so the needs are checked
//! while the test is compiled.

mod cgroup;
mod need;

use std::env;

use need::Need;
use proc_macro::{TokenStream, TokenTree};

/// Takes the place of `#[test]`, as in `#[needs::test(calico, "nginx")]`. `docs/internals/testing.md` lists the needs.
///
/// When a need is not met, the runner gets `<name>::cannot_run_here` instead, which is ignored with the reason and
/// fails if it is run all the same. With `CI` set, only an unset variable excuses a test.
#[proc_macro_attribute]
pub fn test(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let words = arguments.into_iter().map(|token| token.to_string()).filter(|word| word != ",");
    let needs: Vec<_> = words.flat_map(|word| Need::named(&word)).collect();
    let mut variables: Vec<_> = needs.iter().filter_map(Need::variable).collect();
    let name = name_of(&function);

    // Variables come first, so that CI does not fail a test that it would have ignored anyway.
    let unset = needs.iter().filter(|need| need.variable().is_some()).find_map(Need::lack);
    let is_excused = unset.is_some() || env::var_os("CI").is_none();
    let lack = unset.or_else(|| {
        let lack = needs.iter().find_map(Need::lack)?;
        // Cargo cannot see the machine change, so `scripts/test` gives the last of these a new value for each run.
        variables.extend(["CI", "PATH", "KUBEBUILDER_ASSETS", "SERVAL_TEST_RUN"]);
        Some(lack)
    });

    // Cargo compiles a crate again when a variable that `option_env!` has read changes.
    let mut code = String::from_iter(variables.iter().map(|v| format!("const _: Option<&str> = option_env!({v:?});")));
    code += &match lack {
        None => "#[test]".to_owned(),
        Some(reason) => {
            let ignore = if is_excused { format!("#[ignore = {reason:?}]") } else { String::new() };
            let body = format!("let _ = super::{name}; panic!({reason:?})");
            format!("mod {name} {{ #[test] {ignore} fn cannot_run_here() {{ {body} }} }}")
        }
    };
    code.parse::<TokenStream>().expect("the generated code is valid").into_iter().chain(function).collect()
}

fn name_of(function: &TokenStream) -> TokenTree {
    let mut from_keyword = function.clone().into_iter().skip_while(|token| token.to_string() != "fn");
    from_keyword.nth(1).expect("this attribute goes on a function")
}
