//! The sorted list of the groups that an item is in. It can be long, so it is changed for many groups at once.

use smallvec::SmallVec;

pub(super) type GroupId = u32;
/// Sorted.
pub(super) type GroupIds = SmallVec<[GroupId; 4]>;

/// `new` is sorted, and has none of the groups. Each group moves at most once.
pub(super) fn insert_sorted(groups: &mut GroupIds, new: &[GroupId]) {
    let mut end = groups.len();
    groups.extend_from_slice(new);
    for (before, &id) in new.iter().enumerate().rev() {
        let at = groups[..end].partition_point(|&other| other < id);
        groups.copy_within(at..end, at + before + 1);
        groups[at + before] = id;
        end = at;
    }
}

/// `gone` is sorted, and has nothing but some of the groups. Each group moves at most once.
pub(super) fn remove_sorted(groups: &mut GroupIds, gone: &[GroupId]) {
    let mut start = 0;
    for (before, &id) in gone.iter().enumerate() {
        let at = start + groups[start..].partition_point(|&other| other < id);
        groups.copy_within(start..at, start - before);
        start = at + 1;
    }
    groups.copy_within(start.., start - gone.len());
    groups.truncate(groups.len() - gone.len());
    if groups.len() * 4 < groups.capacity() {
        groups.shrink_to_fit();
    }
}

#[test]
fn any_part_of_a_list_can_be_inserted_and_removed() {
    for mask in 0..64 {
        let (part, rest): (Vec<_>, Vec<_>) = (0..6).partition(|id| mask >> id & 1 == 1);
        let mut groups = GroupIds::from_slice(&rest);
        insert_sorted(&mut groups, &part);
        assert_eq!(groups[..], [0, 1, 2, 3, 4, 5]);
        remove_sorted(&mut groups, &part);
        assert_eq!(groups[..], rest);
    }
}
