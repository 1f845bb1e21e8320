//! The paths that one item imports and names.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::{
    Attribute, ImplItem, Item, ItemUse, Meta, Token, UseTree, Visibility,
    punctuated::Punctuated,
    visit::{self, Visit},
};

/// A path's segments, such as `["super", "store", "Store"]`.
pub type Segments = Vec<String>;

/// The start of a path that leads to nothing in this crate.
const NOWHERE: &str = "";

pub struct Import {
    /// What the module calls it, or `*`.
    pub name: String,
    pub path: Segments,
    pub is_reexport: bool,
}

#[derive(Default)]
pub struct References {
    /// Also those inside a function.
    pub imports: Vec<Import>,
    pub paths: Vec<Segments>,
}

impl References {
    pub fn of(item: &Item) -> Self {
        let mut references = Self::default();
        references.visit_item(item);
        references
    }

    fn import(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree, is_reexport));
            }
            UseTree::Glob(_) => return self.imports.push(Import { name: "*".to_owned(), path, is_reexport }),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = alias.unwrap_or_else(|| path.last().unwrap().clone());
        self.imports.push(Import { name, path, is_reexport });
    }

    /// Takes the paths from the arguments of a macro or an attribute, which have no syntax tree.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let is_punct = |at: Option<usize>, wanted: char, spacing: Option<Spacing>| {
            matches!(at.and_then(|at| tokens.get(at)), Some(TokenTree::Punct(punct))
                if punct.as_char() == wanted && spacing.is_none_or(|spacing| punct.spacing() == spacing))
        };
        for (at, token) in tokens.iter().enumerate() {
            let follows = |distance, wanted| is_punct(at.checked_sub(distance), wanted, None);
            match token {
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(name) if follows(1, ':') && follows(2, ':') => {
                    if at < 3 || !matches!(tokens[at - 3], TokenTree::Ident(_)) {
                        self.paths.push(vec![NOWHERE.to_owned()]);
                    }
                    self.paths.last_mut().unwrap().push(name.to_string());
                }
                TokenTree::Ident(name) => {
                    let is_member = follows(1, '.') && !follows(2, '.');
                    let is_label = is_punct(Some(at + 1), ':', Some(Spacing::Alone));
                    self.paths.push(vec![if is_member || is_label { NOWHERE.to_owned() } else { name.to_string() }]);
                }
                // A format string names constants in braces.
                TokenTree::Literal(literal) => {
                    for rest in literal.to_string().replace("{{", "").split('{').skip(1) {
                        self.paths.extend(rest.split(['}', ':']).next().map(|name| vec![name.to_owned()]));
                    }
                }
                TokenTree::Punct(_) => {}
            }
        }
    }
}

impl<'ast> Visit<'ast> for References {
    fn visit_item_use(&mut self, item: &'ast ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.import(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.paths.push(segments(path));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    fn visit_attribute(&mut self, attribute: &'ast Attribute) {
        let Meta::List(list) = &attribute.meta else { return };
        self.scan(list.tokens.clone());
        // serde takes its paths in quotes.
        if list.path.is_ident("serde") {
            for quoted in list.tokens.to_string().split('"').skip(1).step_by(2).filter(|text| text.contains("::")) {
                self.paths.push(quoted.split("::").map(str::to_owned).collect());
            }
        }
    }

    /// `pub(in crate::a)` uses nothing of `a`.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}
}

pub fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// Whether one of the attributes is `cfg(test)` or `cfg(all(test, ..))`.
pub fn is_for_tests(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => {
                list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap().iter().any(needs_test)
            }
            _ => condition.path().is_ident("test"),
        }
    }
    attributes.iter().any(|attribute| needs_test(&attribute.meta))
}
