//! Spool directories that the first release left behind, in every state that format 1 can store.
//!
//! | File | Job |
//! |---|---|
//! | `stories` | How each directory came about, and which rows it owes |
//! | `rows`, `tables` | What the stories publish, and where it goes |
//! | `recorder`, `archive` | Telling a story to a release, and keeping what is left |
//! | `site` | Setting an archive up again, and checking the table at the end |
//! | `values`, `decoder` | A reader of format 1 that does not change with `src/` |
//! | `variants`, `account`, `delivery`, `migration` | The tests |

mod account;
mod archive;
mod decoder;
mod delivery;
mod migration;
mod recorder;
mod rows;
mod site;
mod stories;
mod tables;
#[rustfmt::skip]
mod values;
mod variants;
