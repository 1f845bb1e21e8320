//! Finds the cycles among the children and the own items of each module.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use crate::references::Segments;

/// Code of the module `from`, written in `file`, names `item` of the module `to`.
pub struct Edge {
    pub from: Segments,
    pub to: Segments,
    pub file: PathBuf,
    pub item: String,
}

/// The nodes inside one module, and for each pair of them the edges from the first to the second.
type Graph<'e> = BTreeMap<(String, String), Vec<&'e Edge>>;

/// So many items are shown for each step of a cycle.
const SHOWN: usize = 6;

/// One text for each set of nodes that all reach each other. It has a line for each step between two of them.
pub fn describe(edges: &[Edge]) -> Vec<String> {
    let mut graphs = BTreeMap::<&[String], Graph>::new();
    for edge in edges.iter().filter(|edge| edge.from != edge.to) {
        let depth = edge.from.iter().zip(&edge.to).take_while(|(from, to)| from == to).count();
        let node = |module: &Segments| {
            let steps = module.iter().take(depth + 1).map(String::as_str);
            Vec::from_iter(["crate"].into_iter().chain(steps)).join("::")
        };
        graphs
            .entry(&edge.from[..depth])
            .or_default()
            .entry((node(&edge.from), node(&edge.to)))
            .or_default()
            .push(edge);
    }

    let mut cycles = BTreeMap::<_, String>::new();
    for (parent, graph) in &graphs {
        for ((from, to), edges) in graph.iter().filter(|((from, to), _)| reached(graph, to).contains(from)) {
            let uses =
                BTreeSet::from_iter(edges.iter().map(|edge| format!("{} in {}", edge.item, edge.file.display())));
            let more = if uses.len() > SHOWN { ", and more" } else { "" };
            let shown = Vec::from_iter(uses.into_iter().take(SHOWN)).join(", ");
            // The nodes of one cycle reach the same nodes.
            *cycles.entry((parent, reached(graph, to))).or_default() += &format!("{from} -> {to}: {shown}{more}\n");
        }
    }
    cycles.into_values().collect()
}

fn reached<'g>(graph: &'g Graph, start: &'g String) -> BTreeSet<&'g String> {
    let mut reached = BTreeSet::new();
    let mut waiting = vec![start];
    while let Some(node) = waiting.pop() {
        if reached.insert(node) {
            waiting.extend(graph.keys().filter(|(from, _)| from == node).map(|(_, to)| to));
        }
    }
    reached
}
