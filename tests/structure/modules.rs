//! A crate's modules, and which of them depends on which.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use syn::{Attribute, Expr, ExprLit, Ident, Item, ItemMod, Lit, Meta, Type};

use crate::{
    cycles::Edge,
    references::{Import, References, Segments, is_for_tests, segments},
};

/// Returns a file's text, if it exists.
type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// Each module by its path from the crate's root.
#[derive(Default)]
pub struct Crate(BTreeMap<Segments, Module>);

#[derive(Default)]
struct Module {
    file: PathBuf,
    items: BTreeSet<String>,
    imports: Vec<Import>,
    /// The paths that each item names, with the item's type if it is an inherent `impl` block.
    code: Vec<(Option<Segments>, Vec<Segments>)>,
}

/// What a path leads to.
#[derive(Clone, PartialEq)]
enum Definition {
    Module(Segments),
    Item { module: Segments, name: String },
}

impl Crate {
    pub fn read(root: &Path, read: ReadFile) -> Self {
        let mut this = Self::default();
        this.add_file(Vec::new(), root, root.parent().unwrap(), read);
        this
    }

    /// The files of the module's children are in `folder`.
    fn add_file(&mut self, path: Segments, file: &Path, folder: &Path, read: ReadFile) {
        let text = read(file).unwrap_or_else(|| panic!("cannot read {}", file.display()));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        if !is_for_tests(&parsed.attrs) {
            self.add_items(path, file, folder, &parsed.items, read);
        }
    }

    fn add_items(&mut self, path: Segments, file: &Path, folder: &Path, items: &[Item], read: ReadFile) {
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        for item in items {
            let (attributes, name) = head(item);
            if is_for_tests(attributes) {
                continue;
            }
            if let Item::Mod(child) = item {
                self.add_child(&path, child, file, folder, read);
                continue;
            }
            let references = References::of(item);
            module.items.extend(name.map(Ident::to_string));
            module.imports.extend(references.imports);
            module.code.push((inherent_type(item), references.paths));
        }
        self.0.insert(path, module);
    }

    fn add_child(&mut self, parent: &[String], child: &ItemMod, file: &Path, folder: &Path, read: ReadFile) {
        let name = child.ident.to_string();
        let folder = folder.join(&name);
        let path = [parent, &[name]].concat();
        if let Some((_, items)) = &child.content {
            self.add_items(path, file, &folder, items, read);
        } else if let Some(given) = child.attrs.iter().find_map(given_path) {
            let file = file.with_file_name(given);
            self.add_file(path, &file, file.parent().unwrap(), read);
        } else {
            let beside = Some(folder.with_extension("rs")).filter(|file| read(file).is_some());
            self.add_file(path, &beside.unwrap_or(folder.join("mod.rs")), &folder, read);
        }
    }

    pub fn edges(&self) -> Vec<Edge> {
        let mut edges = Vec::new();
        for (path, module) in &self.0 {
            let mut depend = |from: &Segments, named: &Segments| {
                for (to, item) in self.items_at(path, named) {
                    edges.push(Edge { from: from.clone(), to, file: module.file.clone(), item });
                }
            };
            for (own_type, paths) in &module.code {
                let homes = own_type.iter().flat_map(|own_type| self.items_at(path, own_type));
                let owner = homes.map(|(home, _)| home).find(|home| path.starts_with(home));
                paths.iter().for_each(|named| depend(owner.as_ref().unwrap_or(path), named));
            }
            // A trait can be in use without being named.
            let named = BTreeSet::from_iter(module.code.iter().flat_map(|(_, paths)| paths).filter_map(|p| p.first()));
            for import in module.imports.iter().filter(|import| !import.is_reexport && !named.contains(&import.name)) {
                depend(path, &import.path);
            }
        }
        edges
    }

    /// The items of this crate that `path` names inside `module`, each after the module that defines it.
    fn items_at(&self, module: &[String], path: &[String]) -> Vec<(Segments, String)> {
        let item = |found| if let Definition::Item { module, name } = found { Some((module, name)) } else { None };
        self.resolve(module, path, &mut Vec::new()).into_iter().filter_map(item).collect()
    }

    /// There can be several answers, since a module and a function may have the same name.
    fn resolve(&self, module: &[String], path: &[String], open: &mut Vec<(Segments, String)>) -> Vec<Definition> {
        let Some((name, rest)) = path.split_first() else { return vec![Definition::Module(module.to_vec())] };
        let found = match name.as_str() {
            "crate" => vec![Definition::Module(Vec::new())],
            "self" => vec![Definition::Module(module.to_vec())],
            "super" => vec![Definition::Module(module[..module.len() - 1].to_vec())],
            _ => self.look_up(module, name, open),
        };
        match found.iter().find(|found| matches!(found, Definition::Module(_))) {
            Some(Definition::Module(inner)) if !rest.is_empty() => self.resolve(inner, rest, open),
            _ => found,
        }
    }

    /// `open` holds the look-ups that led to this one, because imports may refer to each other.
    fn look_up(&self, path: &[String], name: &str, open: &mut Vec<(Segments, String)>) -> Vec<Definition> {
        let Some(module) = self.0.get(path) else { return Vec::new() };
        let mut found = Vec::new();
        let child = [path, &[name.to_owned()]].concat();
        if self.0.contains_key(&child) {
            found.push(Definition::Module(child));
        }
        if module.items.contains(name) {
            found.push(Definition::Item { module: path.to_vec(), name: name.to_owned() });
        }
        let question = (path.to_vec(), name.to_owned());
        if open.contains(&question) {
            return found;
        }
        open.push(question);
        for import in module.imports.iter().filter(|import| import.name == name) {
            found.extend(self.resolve(path, &import.path, open));
        }
        if found.is_empty() {
            for glob in module.imports.iter().filter(|import| import.name == "*") {
                for source in self.resolve(path, &glob.path, open) {
                    if let Definition::Module(source) = source {
                        found.extend(self.look_up(&source, name, open));
                    }
                }
            }
        }
        open.pop();
        found
    }
}

/// An item's attributes, and the name that it defines.
fn head(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Mod(item) => (&item.attrs, None),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        _ => (&[], None),
    }
}

fn inherent_type(item: &Item) -> Option<Segments> {
    let Item::Impl(block) = item else { return None };
    let Type::Path(own_type) = &*block.self_ty else { return None };
    block.trait_.is_none().then(|| segments(&own_type.path))
}

/// The file in `#[path = "file"]`.
fn given_path(attribute: &Attribute) -> Option<String> {
    let Meta::NameValue(pair) = &attribute.meta else { return None };
    let Expr::Lit(ExprLit { lit: Lit::Str(file), .. }) = &pair.value else { return None };
    pair.path.is_ident("path").then(|| file.value())
}
