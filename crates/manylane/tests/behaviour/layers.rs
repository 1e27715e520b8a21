//! The shape of the workspace: what each crate may know, no circles within one, and one set of features.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;

/// What one crate may know. Lists are words, and the workspace's crates go by their folders.
struct Layer {
    name: &'static str,
    /// The crates of the workspace that it may depend on.
    uses: &'static str,
    /// How the names of packages start that it must not build on, even through others.
    never_builds_on: &'static str,
    /// Parts of DataFusion, which is one dependency, that its code must not name.
    never_names: &'static str,
}

const NO_DATAFUSION: &str = "datafusion arrow sqlparser tokio";
const NO_GPU: &str = "manylane-gpu cudarc opencl ballista pgwire";
const NO_PROTOCOLS: &str = "ballista pgwire";

#[rustfmt::skip]
const LAYERS: [Layer; 19] = [
    layer("kernel", "", NO_DATAFUSION, ""),
    layer("cpu", "kernel", NO_DATAFUSION, ""),
    layer("gpu", "kernel", NO_DATAFUSION, ""),
    layer("placement", "kernel cpu gpu", NO_DATAFUSION, ""),
    layer("common", "kernel cpu", NO_GPU, "datafusion::sql sqlparser"),
    layer("parquet", "kernel cpu", "datafusion sqlparser manylane-gpu", ""),
    layer("io", "common parquet", NO_GPU, ""),
    layer("functions", "common kernel cpu", NO_GPU, "datafusion::sql sqlparser ExecutionPlan object_store"),
    layer("sql", "common functions", NO_GPU, "physical_plan ExecutionPlan object_store"),
    layer("lower", "common functions kernel", NO_GPU, "datafusion::sql sqlparser datasource object_store futures"),
    layer("engine", "common functions kernel cpu gpu placement lower parquet", NO_PROTOCOLS, "datafusion::sql sqlparser csv"),
    layer("manylane", "common functions kernel cpu gpu placement lower engine io sql", NO_PROTOCOLS, "manylane_kernel::Builder"),
    layer("tsdb", "manylane", NO_PROTOCOLS, ""),
    layer("server", "manylane tsdb", "ballista", ""),
    layer("shell", "manylane workspace-hack", NO_PROTOCOLS, ""),
    layer("cli", "manylane kernel shell server tsdb workspace-hack", "ballista", ""),
    layer("python", "manylane cli workspace-hack", "ballista", ""),
    layer("cluster", "manylane shell workspace-hack", "pgwire", ""),
    layer("workspace-hack", "", NO_PROTOCOLS, ""),
];

const fn layer(
    name: &'static str,
    uses: &'static str,
    never_builds_on: &'static str,
    never_names: &'static str,
) -> Layer {
    Layer {
        name,
        uses,
        never_builds_on,
        never_names,
    }
}

fn package(folder: &str) -> String {
    match folder {
        "manylane" => folder.to_owned(),
        _ => format!("manylane-{folder}"),
    }
}

fn crates() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The packages of `cargo tree`, each with its version and features.
fn tree(arguments: &str) -> BTreeSet<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--locked", "--prefix=none", "--format={p} {f}"])
        .args(arguments.split_whitespace())
        .current_dir(crates().parent().unwrap())
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = text.lines().filter(|line| !line.is_empty());
    lines.map(|line| line.replace(" (*)", "")).collect()
}

fn name_of(line: &str) -> &str {
    line.split(' ').next().unwrap()
}

/// The files below `folder` with their code, less comments and tests.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let ignored = Regex::new(r"(?m)^\s*//.*|^#\[cfg\(test\)\]\nmod \w+ \{(?s:.*?)^\}").unwrap();
    let files = glob::glob(&format!("{}/**/*.rs", folder.display())).unwrap();
    let files = files.map(|file| file.unwrap().strip_prefix(folder).unwrap().to_owned());
    files
        .filter(|file| !file.with_extension("").iter().any(|part| part == "tests"))
        .map(|file| {
            let text = std::fs::read_to_string(folder.join(&file)).unwrap();
            (file, ignored.replace_all(&text, "").into_owned())
        })
        .collect()
}

#[test]
fn every_crate_has_a_layer() {
    let members = tree("--workspace --depth=0");
    assert_eq!(
        BTreeSet::from_iter(members.iter().map(|line| name_of(line).to_owned())),
        LAYERS.iter().map(|layer| package(layer.name)).collect()
    );
}

#[test]
fn no_crate_depends_on_what_it_must_never_know() {
    for layer in &LAYERS {
        let own = package(layer.name);
        let allowed: Vec<String> = layer.uses.split_whitespace().map(package).collect();
        for line in tree(&format!("-p {own} --edges=normal --depth=1")) {
            let name = name_of(&line).to_owned();
            assert!(
                !name.starts_with("manylane") || name == own || allowed.contains(&name),
                "{own} must not depend on {name}"
            );
        }
        for line in tree(&format!("-p {own} --edges=normal")) {
            let mut banned = layer.never_builds_on.split_whitespace();
            assert!(
                !banned.any(|start| line.starts_with(start)),
                "{own} must not build on {line}"
            );
        }
        for (file, code) in sources(&crates().join(layer.name).join("src")) {
            for word in layer.never_names.split_whitespace() {
                assert!(!code.contains(word), "{file:?} of {own} names {word}");
            }
        }
    }
}

/// The first name of each path in `tree`, which is what follows `crate::`.
fn first_names(tree: &str) -> Vec<&str> {
    let (mut names, mut depth, mut is_first) = (Vec::new(), 0, true);
    for token in tree.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
        let name = token.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
        if is_first && !name.is_empty() {
            names.push(name);
            is_first = false;
        }
        match token.chars().last() {
            Some('{') if name.is_empty() => depth += 1,
            Some('}') => depth -= 1,
            Some(',') => is_first = depth == 1,
            _ => {}
        }
        if depth <= 0 {
            break;
        }
    }
    names
}

/// For each top-level module, the others that it uses. A name that the root re-exports counts as its module's.
fn module_graph(files: &[(PathBuf, String)]) -> BTreeMap<String, BTreeSet<String>> {
    let top = |file: &Path| Some(file.with_extension("").iter().next()?.to_str()?.to_owned());
    let modules: BTreeSet<String> = files.iter().flat_map(|(file, _)| top(file)).collect();
    let is_root = |file: &Path| file == "lib.rs" || file == "main.rs";
    let imports = Regex::new(r"use (?:crate::)?(\w+)::([^;]*);").unwrap();
    let mut homes = BTreeMap::new();
    for (_, code) in files.iter().filter(|(file, _)| is_root(file)) {
        for (_, [module, items]) in imports.captures_iter(code).map(|found| found.extract()) {
            let names = items.split(|c: char| !c.is_alphanumeric() && c != '_');
            homes.extend(names.map(|name| (name, module)));
        }
    }
    let paths = Regex::new(r"\b(?:crate::|(?:super::)+)").unwrap();
    let mut graph = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, code) in files.iter().filter(|(file, _)| !is_root(file)) {
        let (own, depth) = (top(file).unwrap(), file.iter().count());
        let depth = depth - usize::from(file.ends_with("mod.rs"));
        let from_root = paths.find_iter(code).filter(|start| {
            start.as_str() == "crate::" || start.as_str().matches("super").count() == depth
        });
        let used = from_root
            .flat_map(|start| first_names(&code[start.end()..]))
            .filter_map(|name| modules.get(name).or_else(|| modules.get(*homes.get(name)?)));
        let others: Vec<String> = used.filter(|name| **name != own).cloned().collect();
        graph.entry(own).or_default().extend(others);
    }
    graph
}

/// The modules that are in a circle, or use one.
fn circles(files: &[(PathBuf, String)]) -> BTreeMap<String, BTreeSet<String>> {
    let mut graph = module_graph(files);
    while let Some(leaf) = graph.keys().find(|name| graph[*name].is_empty()).cloned() {
        graph.remove(&leaf);
        for used in graph.values_mut() {
            used.remove(&leaf);
        }
    }
    graph
}

#[test]
fn no_top_level_modules_form_a_circle() {
    for Layer { name, .. } in LAYERS {
        let left = circles(&sources(&crates().join(name).join("src")));
        assert!(left.is_empty(), "there is a circle in {name}: {left:#?}");
    }
}

#[test]
fn a_circle_is_found_however_it_is_spelled() {
    let count = |back: &str| {
        let files = [
            ("lib.rs", "pub use a::{Thing, other};"),
            ("a.rs", "use crate::b::Item;"),
            ("b/mod.rs", ""),
            ("b/inner.rs", back),
            ("c.rs", ""),
        ];
        circles(&files.map(|(file, code)| (file.into(), code.to_owned()))).len()
    };
    for back in [
        "use crate::a::Thing;",
        "use crate::{c::{x, y}, Thing};",
        "fn f() { super::super::other() }",
    ] {
        assert_eq!(count(back), 2, "{back}");
    }
    assert_eq!(count("use super::a; use crate::c::{a, Thing};"), 0);
}

/// If this fails, run `cargo hakari generate`. The crates without DataFusion build their few dependencies apart.
#[test]
fn every_build_has_the_features_of_the_whole_workspace() {
    let whole = tree("--workspace --edges=normal,build,dev");
    let programs = [
        "",
        "-p manylane-cli",
        "-p manylane-cluster",
        "-p manylane-python",
    ];
    let builds = programs.map(|chosen| format!("{chosen} --edges=normal,build"));
    let layers = LAYERS
        .iter()
        .filter(|layer| layer.never_builds_on != NO_DATAFUSION);
    let tests = layers.map(|layer| format!("-p {} --edges=normal,build,dev", package(layer.name)));
    for arguments in builds.into_iter().chain(tests) {
        let own = tree(&arguments);
        let different = Vec::from_iter(own.difference(&whole));
        assert!(different.is_empty(), "with {arguments}: {different:#?}");
    }
}
