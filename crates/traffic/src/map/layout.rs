//! Where the boxes and the lines go: in columns, so that connections run from left to right where they can.
//!
//! A line that passes a column has a *lane* there, which takes room as a box does. Lines share their lanes only if they
//! have the same sender or the same row, so whatever way the eye follows is a real one.

use std::{cmp::Reverse, collections::BTreeMap};

use super::graph::{ArrowStyle, TalkGraph};

pub(super) const HEADER_HEIGHT: f64 = 44.0;
pub(super) const ROW_HEIGHT: f64 = 36.0;
const MAX_COLUMNS: usize = 6;
/// The room above and below a box, and a lane.
const BOX_MARGIN: f64 = 13.0;
const LANE_MARGIN: f64 = 5.0;
/// The layout is the best of this many, each from another first order.
const ATTEMPTS: usize = 24;
const SWEEPS: usize = 12;
/// A crossing is as bad as this much vertical travel.
const CROSSING_COST: f64 = 60.0;

/// A box or a lane. The boxes come first, in the graph's order.
#[derive(Clone)]
pub(super) struct MapSlot {
    pub column: usize,
    pub top: f64,
    /// 0 for a lane.
    pub height: f64,
    /// For each of a box's rows, its place from the top.
    pub row_places: Vec<usize>,
}

/// Where a piece of a line meets a slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MapAnchor {
    /// On the right side of a box.
    Sender(usize, ArrowStyle),
    /// On the left side of a box.
    Row(usize, usize),
    LaneLeft(usize),
    LaneRight(usize),
}

#[derive(Clone)]
pub(super) struct MapPiece {
    pub ends: [MapAnchor; 2],
    pub style: ArrowStyle,
    /// `None` if several share it.
    pub sender: Option<usize>,
}

#[derive(Clone)]
pub(super) struct MapLayout {
    pub slots: Vec<MapSlot>,
    pub pieces: Vec<MapPiece>,
}

/// One sender of one row.
#[derive(Clone, Copy)]
struct MapArrow {
    from: usize,
    to: usize,
    row: usize,
    style: ArrowStyle,
}

impl MapAnchor {
    pub fn slot(self) -> usize {
        let (Self::Sender(slot, _) | Self::Row(slot, _) | Self::LaneLeft(slot) | Self::LaneRight(slot)) = self;
        slot
    }

    pub fn is_on_the_right(self) -> bool {
        matches!(self, Self::Sender(..) | Self::LaneRight(_))
    }
}

/// Each box's column.
fn columns(boxes: usize, arrows: &[MapArrow]) -> Vec<usize> {
    let arrows = Vec::from_iter(arrows.iter().filter(|arrow| arrow.from != arrow.to));
    // An order in which few arrows point back, by the greedy method of Eades, Lin and Smyth.
    let (mut left, mut front, mut back) = (Vec::from_iter(0..boxes), Vec::new(), Vec::new());
    loop {
        let weight = |is_at: &dyn Fn(&MapArrow) -> bool| -> i32 {
            let among = arrows.iter().filter(|it| is_at(it) && left.contains(&it.from) && left.contains(&it.to));
            among.map(|arrow| if arrow.style == ArrowStyle::Answered { 3 } else { 1 }).sum()
        };
        let degrees =
            left.iter().enumerate().map(|(at, &own)| (at, weight(&|it| it.from == own), weight(&|it| it.to == own)));
        let next = degrees.max_by_key(|&(at, out, into)| (out == 0, into == 0, out - into, Reverse(at)));
        let Some((at, out, _)) = next else { break };
        (if out == 0 { &mut back } else { &mut front }).push(left.remove(at));
    }
    front.extend(back.into_iter().rev());
    let place = |own: usize| front.iter().position(|other| *other == own);
    let forward = Vec::from_iter(arrows.into_iter().filter(|arrow| place(arrow.from) < place(arrow.to)));
    let mut depths = vec![0; boxes];
    for &own in &front {
        depths[own] = forward.iter().filter(|it| it.to == own).map(|it| depths[it.from] + 1).max().unwrap_or(0);
    }
    // A box that sends more arrows than it gets moves up to its receivers.
    for &own in front.iter().rev() {
        let receivers = Vec::from_iter(forward.iter().filter(|it| it.from == own).map(|it| depths[it.to] - 1));
        if receivers.len() > forward.iter().filter(|it| it.to == own).count() {
            depths[own] = receivers.into_iter().min().unwrap_or(0);
        }
    }
    let count = depths.iter().max().map_or(1, |deepest| deepest + 1);
    depths.into_iter().map(|depth| depth * count.min(MAX_COLUMNS) / count).collect()
}

impl MapLayout {
    pub fn of(graph: &TalkGraph) -> Self {
        let mut arrows = Vec::new();
        for (to, receiver) in graph.boxes.iter().enumerate() {
            for (row, own) in receiver.rows.iter().enumerate() {
                arrows.extend(own.senders.iter().map(|&(from, _)| MapArrow { from, to, row, style: own.ports.style }));
            }
        }
        let slots = graph.boxes.iter().zip(columns(graph.boxes.len(), &arrows)).map(|(own, column)| MapSlot {
            column,
            top: 0.0,
            height: HEADER_HEIGHT + ROW_HEIGHT * own.rows.len() as f64,
            row_places: (0..own.rows.len()).collect(),
        });
        let mut layout = Self { slots: slots.collect(), pieces: Vec::new() };
        layout.route(&arrows);
        let attempts = (0..ATTEMPTS).map(|attempt| layout.clone().arranged(attempt)).map(|it| (it.cost(), it));
        attempts.min_by(|one, other| one.0.total_cmp(&other.0)).map_or(layout.clone(), |(_, best)| best)
    }

    /// Makes the lanes and the pieces.
    fn route(&mut self, arrows: &[MapArrow]) {
        let columns = Vec::from_iter(self.slots.iter().map(|slot| slot.column));
        let passed = |arrow: &MapArrow| match (columns[arrow.from], columns[arrow.to]) {
            (from, to) if from < to => Vec::from_iter(from + 1..to),
            (from, to) => Vec::from_iter((to..=from).rev()),
        };
        let ends = |arrow: &MapArrow| [MapAnchor::Sender(arrow.from, arrow.style), MapAnchor::Row(arrow.to, arrow.row)];
        let sharers =
            |end: &MapAnchor| arrows.iter().filter(|it| ends(it).contains(end) && !passed(it).is_empty()).count();
        let (mut lanes, mut pieces) = (BTreeMap::new(), BTreeMap::new());
        for arrow in arrows {
            let [start, finish] = ends(arrow);
            let bundle = if sharers(&start) >= sharers(&finish) { start } else { finish };
            let mut way = vec![start];
            for column in passed(arrow) {
                let lane = *lanes.entry((bundle, column)).or_insert_with(|| {
                    self.slots.push(MapSlot { column, top: 0.0, height: 0.0, row_places: Vec::new() });
                    self.slots.len() - 1
                });
                let [left, right] = [MapAnchor::LaneLeft(lane), MapAnchor::LaneRight(lane)];
                way.extend(if columns[arrow.from] < columns[arrow.to] { [left, right] } else { [right, left] });
            }
            way.push(finish);
            for ends in way.windows(2).map(|pair| [pair[0], pair[1]]) {
                let piece =
                    pieces.entry(ends).or_insert(MapPiece { ends, style: arrow.style, sender: Some(arrow.from) });
                piece.sender.take_if(|sender| *sender != arrow.from);
            }
        }
        self.pieces = pieces.into_values().collect();
    }

    pub fn columns(&self) -> usize {
        self.slots.iter().map(|slot| slot.column + 1).max().unwrap_or(0)
    }

    pub fn y(&self, anchor: MapAnchor) -> f64 {
        let slot = &self.slots[anchor.slot()];
        slot.top
            + match anchor {
                MapAnchor::Sender(_, ArrowStyle::Answered) => HEADER_HEIGHT / 2.0,
                MapAnchor::Sender(_, ArrowStyle::Unanswered) => HEADER_HEIGHT / 2.0 - 11.0,
                MapAnchor::Sender(_, ArrowStyle::Denied) => HEADER_HEIGHT / 2.0 + 11.0,
                MapAnchor::Row(_, row) => HEADER_HEIGHT + ROW_HEIGHT * (slot.row_places[row] as f64 + 0.5),
                MapAnchor::LaneLeft(_) | MapAnchor::LaneRight(_) => 0.0,
            }
    }

    /// Moves each column's slots toward their neighbours, again and again.
    fn arranged(mut self, attempt: usize) -> Self {
        let mut links = vec![Vec::new(); self.slots.len()];
        for MapPiece { ends: [one, other], .. } in
            self.pieces.iter().filter(|it| it.ends[0].slot() != it.ends[1].slot())
        {
            links[one.slot()].push([*one, *other]);
            links[other.slot()].push([*other, *one]);
        }
        let columns = self.columns();
        for column in 0..columns {
            // The golden ratio scatters the slots in another way for each attempt.
            self.stack(column, |_, slot| ((slot * (attempt + 1)) as f64 * 0.618_034).fract());
        }
        for sweep in 0..SWEEPS {
            let is_rightward = (sweep + attempt).is_multiple_of(2);
            for step in 0..columns {
                let column = if is_rightward { step } else { columns - 1 - step };
                for slot in self.slots_of(column) {
                    self.sort_rows(slot, &links[slot]);
                }
                // The early sweeps look only behind them, which untangles. The late ones look both ways, which evens out.
                let counts = |own: MapAnchor| sweep >= SWEEPS / 2 || own.is_on_the_right() != is_rightward;
                self.stack(column, |layout, slot| {
                    let pulls = links[slot].iter().filter(|[own, _]| counts(*own));
                    layout.slots[slot].top + mean(pulls.map(|[own, other]| layout.y(*other) - layout.y(*own)))
                });
            }
        }
        let top = self.slots.iter().map(|slot| slot.top).fold(f64::INFINITY, f64::min);
        for slot in &mut self.slots {
            slot.top = (slot.top - top).round();
        }
        self
    }

    fn slots_of(&self, column: usize) -> Vec<usize> {
        (0..self.slots.len()).filter(|slot| self.slots[*slot].column == column).collect()
    }

    /// Puts a box's rows into the order in which their lines arrive.
    fn sort_rows(&mut self, slot: usize, links: &[[MapAnchor; 2]]) {
        let arrival = |row| mean(links.iter().filter(|it| it[0] == MapAnchor::Row(slot, row)).map(|it| self.y(it[1])));
        let mut rows = Vec::from_iter((0..self.slots[slot].row_places.len()).map(|row| (arrival(row), row)));
        rows.sort_by(|one, other| one.0.total_cmp(&other.0));
        for (place, (_, row)) in rows.into_iter().enumerate() {
            self.slots[slot].row_places[row] = place;
        }
    }

    /// Puts a column's slots as near to their `wanted` tops as they can be without touching.
    fn stack(&mut self, column: usize, wanted: impl Fn(&Self, usize) -> f64) {
        let mut slots = Vec::from_iter(self.slots_of(column).into_iter().map(|slot| (slot, wanted(self, slot))));
        let middle = |(slot, top): &(usize, f64)| top + self.slots[*slot].height / 2.0;
        slots.sort_by(|one, other| middle(one).total_cmp(&middle(other)));
        // Slots that would overlap move as one block. Each block has the sum of its slots' shifts, and their number.
        let (mut blocks, mut offset) = (Vec::<(f64, usize)>::new(), 0.0);
        for &(slot, top) in &slots {
            let slot = &mut self.slots[slot];
            let margin = if slot.height > 0.0 { BOX_MARGIN } else { LANE_MARGIN };
            slot.top = offset + margin;
            offset = slot.top + slot.height + margin;
            let mut block = (top - slot.top, 1);
            while let Some(above) = blocks.pop_if(|above| above.0 / above.1 as f64 > block.0 / block.1 as f64) {
                block = (above.0 + block.0, above.1 + block.1);
            }
            blocks.push(block);
        }
        let shifts = blocks.into_iter().flat_map(|(sum, count)| std::iter::repeat_n(sum / count as f64, count));
        for ((slot, _), shift) in slots.into_iter().zip(shifts) {
            self.slots[slot].top += shift;
        }
    }

    fn cost(&self) -> f64 {
        let mut gaps = vec![Vec::new(); self.columns()];
        let mut travel = 0.0;
        for MapPiece { ends, .. } in &self.pieces {
            let [(one, one_y), (other, other_y)] = ends.map(|end| (self.slots[end.slot()].column, self.y(end)));
            travel += (one_y - other_y).abs();
            if one != other {
                gaps[one.min(other)].push(if one < other { (one_y, other_y) } else { (other_y, one_y) });
            }
        }
        let crossings = |gap: &Vec<(f64, f64)>| -> usize {
            gap.iter().map(|one| gap.iter().filter(|other| one.0 < other.0 && one.1 > other.1).count()).sum()
        };
        travel + CROSSING_COST * gaps.iter().map(crossings).sum::<usize>() as f64
    }
}

/// 0 for none.
fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    if count > 0.0 { sum / count } else { 0.0 }
}
