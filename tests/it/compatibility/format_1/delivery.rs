//! The daemon goes on from each archive, and delivers what it owes.

use super::site::Site;
use super::stories::ALL;

/// Makes a test of each story, so that they run side by side and fail by name.
macro_rules! deliver_each {
    ($($test:ident: $story:ident,)+) => {
        $(
            #[test]
            fn $test() {
                Site::restore(&super::stories::$story).assert_delivers_what_is_owed();
            }
        )+
        const _: () = assert!([$(stringify!($story)),+].len() == ALL.len(), "a story has no test");
    };
}

deliver_each! {
    mapped_in_doubt: MAPPED_IN_DOUBT,
    paused: PAUSED,
    dropped: DROPPED,
    open_holes: OPEN_HOLES,
    open_holes_without_identity: OPEN_HOLES_WITHOUT_IDENTITY,
    restore_in_doubt: RESTORE_IN_DOUBT,
    lost_checkpoint: LOST_CHECKPOINT,
    retry_in_doubt: RETRY_IN_DOUBT,
    discarded: DISCARDED,
    dead_letters_full: DEAD_LETTERS_FULL,
    repair_in_doubt: REPAIR_IN_DOUBT,
    waiting_repair: WAITING_REPAIR,
    blind: BLIND,
    rolled_back: ROLLED_BACK,
    expired: EXPIRED,
}
