//! Finding circles among the imports of one crate's modules.
//!
//! A module and its descendants may use each other freely. Any other import counts as an edge
//! between the two siblings under which its ends lie, and those edges must form no circle. A name
//! is followed through re-exports to the module that defines it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// A module's path from the crate's root, or a path as it is written.
type Segments = Vec<String>;

/// What one file refers to.
#[derive(Default)]
struct Module {
    paths: Vec<Segments>,
    /// The names that its `use` items bind, outside inline modules.
    bindings: BTreeMap<String, Segments>,
    /// How many inline modules deep the visitor is.
    depth: usize,
}

impl Module {
    /// Takes note of a path, as seen from the file's own module.
    fn note(&mut self, mut path: Segments) -> Segments {
        let climbs = path.iter().take(self.depth).take_while(|segment| *segment == "super").count();
        path.splice(..climbs, (climbs > 0).then(|| "self".to_owned()));
        self.paths.push(path.clone());
        path
    }

    fn note_tree(&mut self, mut path: Segments, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.note_tree(path, &inner.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.note_tree(path.clone(), tree);
                }
                return;
            }
            UseTree::Glob(_) => return drop(self.note(path)),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        let path = self.note(path);
        if self.depth == 0
            && let Some(bound) = alias.or(path.last().cloned())
        {
            self.bindings.insert(bound, path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_tree(Segments::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if ["crate", "super"].iter().any(|start| path.segments[0].ident == start) {
            self.note(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// Unit tests may use anything.
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            self.depth += 1;
            visit::visit_item_mod(self, item);
            self.depth -= 1;
        }
    }
}

struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    fn parse(files: &[(&Path, &str)]) -> Result<Self> {
        let mut modules = BTreeMap::new();
        for (path, text) in files {
            let mut name: Segments =
                path.with_extension("").iter().map(|it| it.display().to_string()).collect();
            name.pop_if(|last| ["lib", "main", "mod"].contains(&last.as_str()));
            let syntax = syn::parse_file(text)
                .with_context(|| format!("cannot parse {}", path.display()))?;
            let mut module = Module::default();
            module.visit_file(&syntax);
            modules.insert(name, module);
        }
        Ok(Self(modules))
    }

    /// The module that defines what `path` names in module `from`, unless another crate does.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        let mut at = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child = [&at[..], &path[index..=index]].concat();
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ if index == 0 => return None,
                name => {
                    let Some(original) = self.0.get(&at)?.bindings.get(name) else { break };
                    return self.resolve(&at, &[original, &path[index + 1..]].concat());
                }
            }
        }
        Some(at)
    }

    /// For each module, the siblings that it or its descendants import.
    fn edges(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, module) in &self.0 {
            for to in module.paths.iter().filter_map(|path| self.resolve(from, path)) {
                if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    edges
                        .entry(from[..=fork].join("::"))
                        .or_default()
                        .insert(to[..=fork].join("::"));
                }
            }
        }
        edges
    }
}

/// One circle, as in `a -> b -> a`, among files that are given by their paths under `src`.
pub(super) fn find_circle(files: &[(&Path, &str)]) -> Result<Option<String>> {
    let mut edges = Crate::parse(files)?.edges();
    // Peel off the modules that import none of the rest. Each of those that remain imports another.
    while let Some((leaf, _)) =
        edges.iter().find(|(_, to)| !to.iter().any(|to| edges.contains_key(to)))
    {
        edges.remove(&leaf.clone());
    }
    let mut trail: Vec<&str> = Vec::new();
    let mut next = edges.keys().next();
    while let Some(module) = next {
        if let Some(start) = trail.iter().position(|seen| seen == module) {
            return Ok(Some(format!("{} -> {module}", trail[start..].join(" -> "))));
        }
        trail.push(module);
        next = edges[module].iter().find(|to| edges.contains_key(*to));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circle(files: &[(&str, &str)]) -> Option<String> {
        let files: Vec<_> = files.iter().map(|&(path, text)| (Path::new(path), text)).collect();
        find_circle(&files).unwrap()
    }

    #[test]
    fn a_parent_and_its_child_may_use_each_other() {
        let files = [("lib.rs", ""), ("a/mod.rs", "use self::b::B;"), ("a/b.rs", "use super::A;")];
        assert_eq!(circle(&files), None);
    }

    #[test]
    fn a_circle_is_found_through_re_exports_children_and_paths_in_code() {
        let files = [
            ("lib.rs", "pub use c::C as Renamed;"),
            ("a/mod.rs", ""),
            ("a/inner.rs", "use crate::{b::{self, B}, d::D};"),
            ("b.rs", "use crate::Renamed;"),
            ("c.rs", "mod inline { fn f() { super::super::a::g() } }"),
            ("d.rs", ""),
        ];
        assert_eq!(circle(&files).unwrap(), "a -> b -> c -> a");
    }

    #[test]
    fn unit_tests_make_no_circle() {
        let files = [
            ("lib.rs", ""),
            ("a.rs", "use crate::b::B;"),
            ("b.rs", "mod tests { use crate::a::A; }"),
        ];
        assert_eq!(circle(&files), None);
    }
}
