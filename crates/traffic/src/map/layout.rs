//! Where the boxes and the lines go: in columns, so that connections run from left to right where they can.
//!
//! A line that passes a column has a *lane* there, which takes room as a box does. Lines share their lanes only if they
//! have the same sender or the same row, so whatever way the eye follows is a real one.

use std::collections::BTreeMap;

use super::{
    columns,
    graph::{ArrowStyle, MapArrow, MapRow, TalkGraph},
};

pub(super) const HEADER_HEIGHT: f64 = 44.0;
/// From a row's top to where its arrow ends, beside its ports.
pub(super) const ARROW_DEPTH: f64 = 12.0;
/// Of a line that names a row's senders.
pub(super) const CAPTION_HEIGHT: f64 = 13.0;
/// The room above and below a box, and a lane.
const BOX_MARGIN: f64 = 13.0;
const LANE_MARGIN: f64 = 5.0;
/// The layout is the best of this many, each from another first order.
const ATTEMPTS: usize = 24;
const SWEEPS: usize = 12;
/// A crossing is as bad as this much vertical travel.
const CROSSING_COST: f64 = 60.0;
const HEIGHT_COST: f64 = 4.0;

/// A box or a lane. The boxes come first, in the graph's order.
#[derive(Clone)]
pub(super) struct MapSlot {
    pub column: usize,
    pub top: f64,
    /// 0 for a lane.
    pub height: f64,
    /// For each of a box's rows, its distance from the top, and its height.
    rows: Vec<(f64, f64)>,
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
    /// That of its heaviest arrow.
    pub weight: f64,
}

#[derive(Clone)]
pub(super) struct MapLayout {
    pub slots: Vec<MapSlot>,
    pub pieces: Vec<MapPiece>,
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

fn row_height(row: &MapRow) -> f64 {
    2.0 * ARROW_DEPTH + CAPTION_HEIGHT * row.caption.len() as f64
}

impl MapLayout {
    pub fn of(graph: &TalkGraph) -> Self {
        let arrows = graph.arrows();
        let heights =
            Vec::from_iter(graph.boxes.iter().map(|own| HEADER_HEIGHT + own.rows.iter().map(row_height).sum::<f64>()));
        let columns = columns::assign(&Vec::from_iter(heights.iter().map(|height| height + 2.0 * BOX_MARGIN)), &arrows);
        let slots = graph.boxes.iter().zip(columns).zip(heights).map(|((own, column), height)| MapSlot {
            column,
            top: 0.0,
            height,
            rows: own.rows.iter().map(|row| (HEADER_HEIGHT, row_height(row))).collect(),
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
                    self.slots.push(MapSlot { column, top: 0.0, height: 0.0, rows: Vec::new() });
                    self.slots.len() - 1
                });
                let [left, right] = [MapAnchor::LaneLeft(lane), MapAnchor::LaneRight(lane)];
                way.extend(if columns[arrow.from] < columns[arrow.to] { [left, right] } else { [right, left] });
            }
            way.push(finish);
            for ends in way.windows(2).map(|pair| [pair[0], pair[1]]) {
                let piece = pieces.entry(ends).or_insert(MapPiece {
                    ends,
                    style: arrow.style,
                    sender: Some(arrow.from),
                    weight: 0.0,
                });
                piece.weight = piece.weight.max(arrow.weight());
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
                MapAnchor::Row(_, row) => slot.rows[row].0 + ARROW_DEPTH,
                MapAnchor::LaneLeft(_) | MapAnchor::LaneRight(_) => 0.0,
            }
    }

    /// Moves each column's slots toward their neighbours, again and again.
    fn arranged(mut self, attempt: usize) -> Self {
        let mut links = vec![Vec::new(); self.slots.len()];
        for MapPiece { ends: [one, other], weight, .. } in
            self.pieces.iter().filter(|it| it.ends[0].slot() != it.ends[1].slot())
        {
            links[one.slot()].push(([*one, *other], *weight));
            links[other.slot()].push(([*other, *one], *weight));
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
                    let pulls = links[slot].iter().filter(|([own, _], _)| counts(*own));
                    layout.slots[slot].top
                        + mean(pulls.map(|([own, other], weight)| (layout.y(*other) - layout.y(*own), *weight)))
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
    fn sort_rows(&mut self, slot: usize, links: &[([MapAnchor; 2], f64)]) {
        let arrival = |row| {
            let own = links.iter().filter(|([own, _], _)| *own == MapAnchor::Row(slot, row));
            mean(own.map(|([_, other], weight)| (self.y(*other), *weight)))
        };
        let mut rows = Vec::from_iter((0..self.slots[slot].rows.len()).map(|row| (arrival(row), row)));
        rows.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut top = HEADER_HEIGHT;
        for (_, row) in rows {
            let row = &mut self.slots[slot].rows[row];
            row.0 = top;
            top += row.1;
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
        for MapPiece { ends, weight, .. } in &self.pieces {
            let [(one, one_y), (other, other_y)] = ends.map(|end| (self.slots[end.slot()].column, self.y(end)));
            travel += weight * (one_y - other_y).abs();
            if one != other {
                gaps[one.min(other)].push(if one < other {
                    (one_y, other_y, *weight)
                } else {
                    (other_y, one_y, *weight)
                });
            }
        }
        let pairs =
            gaps.iter().flat_map(|gap| gap.iter().flat_map(move |one| gap.iter().map(move |other| (one, other))));
        let crossings = pairs.filter(|(one, other)| one.0 < other.0 && one.1 > other.1);
        let height = self.slots.iter().map(|slot| slot.top + slot.height).fold(0.0, f64::max);
        travel + HEIGHT_COST * height + CROSSING_COST * crossings.map(|(one, other)| one.2 * other.2).sum::<f64>()
    }
}

/// Of values with their weights. It is 0 for none.
fn mean(values: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), (value, weight)| (sum + value * weight, count + weight));
    if count > 0.0 { sum / count } else { 0.0 }
}
