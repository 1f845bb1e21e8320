//! Which column each box stands in, so that most arrows run one step to the right and no column is much too tall.

use super::graph::{ArrowStyle, MapArrow};

const MAX_COLUMNS: usize = 6;
/// Costs, for an arrow that passes a column and for one that must turn around.
const PASSING: f64 = 0.6;
const TURNING: f64 = 5.0;
/// A column costs nothing up to the first height. It costs 1 at the second, and grows with the square.
const TALL: [f64; 2] = [360.0, 540.0];
const STEPS_FOR_EACH_BOX: usize = 600;

fn cost(columns: &[usize], heights: &[f64], arrows: &[MapArrow]) -> f64 {
    let mut cost = 0.0;
    for arrow in arrows {
        let (from, to) = (columns[arrow.from], columns[arrow.to]);
        let way = if from < to { (to - from - 1) as f64 * PASSING } else { TURNING + (from - to) as f64 * PASSING };
        cost += way * arrow.weight() * if arrow.style == ArrowStyle::Answered { 1.0 } else { 0.6 };
    }
    let mut totals = [0.0; MAX_COLUMNS];
    for (column, height) in columns.iter().zip(heights) {
        totals[*column] += height;
    }
    cost + totals.iter().map(|total| ((total - TALL[0]).max(0.0) / (TALL[1] - TALL[0])).powi(2)).sum::<f64>()
}

/// Moves one box after another, and takes a move for the worse as long as it is within a shrinking threshold.
pub(super) fn assign(heights: &[f64], arrows: &[MapArrow]) -> Vec<usize> {
    let mut columns = vec![MAX_COLUMNS / 2; heights.len()];
    let mut current = cost(&columns, heights, arrows);
    let steps = STEPS_FOR_EACH_BOX * heights.len();
    // A fixed sequence, so that the same flows give the same picture.
    let mut state = 1_u64;
    for step in 0..steps {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let moved = step % heights.len();
        let before = std::mem::replace(&mut columns[moved], (state >> 33) as usize % MAX_COLUMNS);
        let next = cost(&columns, heights, arrows);
        if next < current + TURNING * (0.9 - step as f64 / steps as f64).max(0.0) {
            current = next;
        } else {
            columns[moved] = before;
        }
    }
    columns.iter().map(|own| (0..*own).filter(|column| columns.contains(column)).count()).collect()
}
