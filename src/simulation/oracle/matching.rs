//! Sharing reports out among messages, so that a report of ten rows excuses ten and no more.

/// Gives each claim one of the reports that cover it, where report `n` has `room[n]` places.
/// Returns the report of each claim, if it got one.
pub fn assign(claims: &[Vec<usize>], room: &[u64]) -> Vec<Option<usize>> {
    let mut holders = vec![Vec::new(); room.len()];
    for claim in 0..claims.len() {
        place(
            claim,
            claims,
            room,
            &mut holders,
            &mut vec![false; room.len()],
        );
    }
    let mut reports = vec![None; claims.len()];
    for (report, holders) in holders.iter().enumerate() {
        holders
            .iter()
            .for_each(|claim| reports[*claim] = Some(report));
    }
    reports
}

/// Takes a free place, or one whose holder can move to another.
fn place(
    claim: usize,
    claims: &[Vec<usize>],
    room: &[u64],
    holders: &mut [Vec<usize>],
    tried: &mut [bool],
) -> bool {
    for &report in &claims[claim] {
        if std::mem::replace(&mut tried[report], true) {
            continue;
        }
        if (holders[report].len() as u64) < room[report] {
            holders[report].push(claim);
            return true;
        }
        for index in 0..holders[report].len() {
            if place(holders[report][index], claims, room, holders, tried) {
                holders[report][index] = claim;
                return true;
            }
        }
    }
    false
}

#[test]
fn a_report_excuses_no_more_than_it_counts_and_none_goes_unused() {
    assert_eq!(
        assign(&[vec![0, 1], vec![0], vec![0], vec![]], &[1, 1]),
        [Some(1), Some(0), None, None]
    );
}
