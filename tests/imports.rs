//! Checks that imports in `src/` point down the list of layers, and that no files import each other in a circle.
//!
//! A file imports the file that defines an item when it names that item, in a `use` or inline. Re-exports are
//! followed, so a `mod.rs` that only declares and re-exports its children is in no circle. Code that is compiled
//! only for tests or fuzzing is left out. A method call names no path, so it is not seen.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::tarjan_scc, graphmap::DiGraphMap};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

/// The entries of `src/`, from the top layer down.
const LAYERS: [&str; 14] = [
    "lib", "capi", "net", "socket", "lane", "rdma", "resolve", "cm", "fd", "runtime", "status", "config",
    "proto", "sys",
];

type Path = Vec<String>;
/// Returns the text of a file, given its path under `src/`.
type Read<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
struct Module {
    file: String,
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Path>,
    globs: Vec<Path>,
    used: Vec<Path>,
    reexported: Vec<Path>,
    children: Vec<syn::ItemMod>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    let mut conditions = lists.filter(|list| list.path.is_ident("cfg")).map(|list| list.tokens.to_string());
    conditions.any(|text| ["test", "fuzzing", "any(test,fuzzing)"].contains(&&*text.replace(' ', "")))
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree, is_reexport: bool) {
        let extended = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (mut path, alias) = match tree {
            UseTree::Path(step) => return self.add_use(&extended(&step.ident), &step.tree, is_reexport),
            UseTree::Group(all) => {
                return all.items.iter().for_each(|it| self.add_use(prefix, it, is_reexport));
            }
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(leaf) => (extended(&leaf.ident), None),
            UseTree::Rename(leaf) => (extended(&leaf.ident), Some(leaf.rename.to_string())),
        };
        path.pop_if(|last| last == "self");
        self.imported.insert(alias.unwrap_or(path[path.len() - 1].clone()), path.clone());
        if is_reexport { &mut self.reexported } else { &mut self.used }.push(path);
    }

    /// A macro's body has no fixed syntax, so each run of `name::name` in it counts as a path.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut before = String::new();
        for token in tokens {
            match &token {
                TokenTree::Punct(mark) => {
                    before.push(mark.as_char());
                    continue;
                }
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                TokenTree::Ident(name) => match (&*before, self.used.last_mut()) {
                    ("::", Some(path)) => path.push(name.to_string()),
                    (".", _) => {}
                    _ => self.used.push(vec![name.to_string()]),
                },
                TokenTree::Literal(_) => {}
            }
            before.clear();
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Union(it) => (&it.attrs, Some(&it.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, None),
            Item::Use(it) => (&it.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if is_for_tests(attributes) {
            return;
        }
        self.defined.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(child) => self.children.push(child.clone()),
            Item::Use(it) => self.add_use(&[], &it.tree, !matches!(it.vis, Visibility::Inherited)),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.used.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Path, Module>);

enum Target<'a> {
    Module(Path),
    /// An item, by the file that defines it.
    Item(&'a str),
}

impl Crate {
    fn load_file(&mut self, path: Path, read: Read) {
        let stem = path.join("/");
        let files = if path.is_empty() {
            vec!["lib.rs".into()]
        } else {
            vec![format!("{stem}.rs"), stem + "/mod.rs"]
        };
        let (text, file) =
            files.into_iter().find_map(|file| Some((read(&file)?, file))).expect("a module's file");
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        self.load(path, &file, &syntax.items, read);
    }

    fn load(&mut self, path: Path, file: &str, items: &[Item], read: Read) {
        let mut module = Module { file: file.into(), ..Module::default() };
        items.iter().for_each(|item| module.visit_item(item));
        for child in &module.children {
            let path = [&path[..], &[child.ident.to_string()]].concat();
            match &child.content {
                Some((_, items)) => self.load(path, file, items, read),
                None => self.load_file(path, read),
            }
        }
        self.0.insert(path, module);
    }

    /// Finds what `path` means in the module `from`. Gives `None` for local variables and other crates' names.
    /// `depth` bounds the chain of re-exports, since `use log::log` would refer to itself.
    fn resolve(&self, from: &Path, path: &[String], wants_module: bool, depth: u8) -> Option<Target<'_>> {
        let mut at = from.clone();
        for (index, name) in path.iter().enumerate() {
            match &**name {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ => match self.look_up(
                    &at,
                    name,
                    wants_module || index + 1 < path.len(),
                    depth.checked_sub(1)?,
                ) {
                    Some(Target::Module(inner)) => at = inner,
                    // A name that one of our modules has, but does not declare, comes from a macro there.
                    // At the root it is an exported macro, which may be defined anywhere.
                    None if index > 0 && !at.is_empty() && !self.0[&at].imported.contains_key(name) => {
                        return Some(Target::Item(&self.0[&at].file));
                    }
                    other => return other,
                },
            }
        }
        Some(Target::Module(at))
    }

    fn look_up(&self, at: &Path, name: &str, wants_module: bool, depth: u8) -> Option<Target<'_>> {
        let module = &self.0[at];
        let child = [&at[..], &[name.into()]].concat();
        // A module and a function may have the same name.
        let is_also_item = module.defined.contains(name) || module.imported.contains_key(name);
        if self.0.contains_key(&child) && (wants_module || !is_also_item) {
            return Some(Target::Module(child));
        }
        if let Some(path) = module.imported.get(name) {
            return self.resolve(at, path, wants_module, depth);
        }
        if module.defined.contains(name) {
            return Some(Target::Item(&module.file));
        }
        let globs = module.globs.iter().filter(|glob| glob[0] != name);
        globs.filter_map(|glob| self.resolve(at, glob, true, depth / 2)).find_map(|target| match target {
            Target::Module(source) => self.look_up(&source, name, wants_module, depth.checked_sub(1)?),
            Target::Item(_) => None,
        })
    }
}

fn layer(file: &str) -> usize {
    let entry = file.split(['/', '.']).next();
    LAYERS.iter().position(|layer| Some(*layer) == entry).unwrap_or_else(|| panic!("{file} is in no layer"))
}

/// Describes each upward import, and each circle with the names that make it.
fn violations(read: Read, layer: fn(&str) -> usize) -> Vec<String> {
    let mut tree = Crate::default();
    tree.load_file(Path::new(), read);
    let mut upward = BTreeSet::new();
    let mut graph = DiGraphMap::<&str, BTreeSet<&str>>::new();
    for (at, module) in &tree.0 {
        let from = &*module.file;
        for (index, path) in module.used.iter().chain(&module.reexported).enumerate() {
            let Some(Target::Item(to)) = tree.resolve(at, path, false, 12) else { continue };
            if layer(to) < layer(from) {
                upward.insert(format!("upward: {from} -> {to}"));
            } else if index < module.used.len() && to != from {
                let mut names = graph.remove_edge(from, to).unwrap_or_default();
                names.insert(&path[path.len() - 1]);
                graph.add_edge(from, to, names);
            }
        }
    }
    let circles = tarjan_scc(&graph).into_iter().filter(|files| files.len() > 1).map(|files| {
        let edges = graph.all_edges().filter(|(from, to, _)| files.contains(from) && files.contains(to));
        let lines: BTreeSet<_> =
            edges.map(|(from, to, names)| format!("\n  {from} -> {to} {names:?}")).collect();
        format!("circle:{}", String::from_iter(lines).replace('"', ""))
    });
    upward.into_iter().chain(circles).collect()
}

#[test]
fn imports_point_down_and_make_no_circle() {
    let found = violations(&|file| std::fs::read_to_string(format!("src/{file}")).ok(), layer);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn the_command_has_no_circle() {
    let read =
        |file: &str| std::fs::read_to_string(format!("cli/src/{}", file.replace("lib.rs", "main.rs"))).ok();
    let found = violations(&read, |_| 0);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

/// Checks a small crate in which `net/b.rs` uses `net/a.rs`, with `extra` added to `file`.
fn violations_with(file: &str, extra: &str) -> Vec<String> {
    let files = BTreeMap::from([
        ("lib.rs", "mod net; mod sys; pub use net::B;"),
        ("net/mod.rs", "mod a; mod b; pub use a::*; pub use b::B; struct Shared;"),
        ("net/a.rs", "pub struct A(crate::sys::Fd);"),
        ("net/b.rs", "use super::{A, Shared}; pub struct B;"),
        ("sys.rs", "pub struct Fd;"),
    ]);
    violations(&|name| Some(format!("{} {}", files.get(name)?, if name == file { extra } else { "" })), layer)
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    for code in [
        "use crate::net::B;",
        "pub use crate::B as Other;",
        "use crate::net::{self as up}; fn f() { up::B::new() }",
        "use crate::net::*; fn f(b: Vec<B>) {}",
        "fn f() { println!(\"{}\", super::net::B); }",
        "#[cfg(not(test))] mod inner { fn f() { use super::super::B; } }",
    ] {
        assert_eq!(violations_with("sys.rs", code), ["upward: sys.rs -> net/b.rs"], "{code}");
    }
    assert_eq!(violations_with("sys.rs", "#[cfg(test)] mod tests { use crate::net::B; }"), [""; 0]);
}

#[test]
fn a_circle_is_found_through_reexports() {
    let siblings = "circle:\n  net/a.rs -> net/b.rs {B}\n  net/b.rs -> net/a.rs {A}";
    assert_eq!(violations_with("net/a.rs", "fn f(b: super::B) {}"), [siblings]);
    let parent_and_child = "circle:\n  net/b.rs -> net/mod.rs {Shared}\n  net/mod.rs -> net/b.rs {B}";
    assert_eq!(violations_with("net/mod.rs", "fn f(b: B) {}"), [parent_and_child]);
    assert_eq!(violations_with("net/mod.rs", "fn f(a: A) {}"), [""; 0]);
}
