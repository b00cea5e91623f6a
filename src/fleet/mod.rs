//! Many boxes, seen from one desk. ClickHouse is the one place that every box can reach, so each
//! writes its status there, and the desk reads the table.
//!
//! | File | Job |
//! |---|---|
//! | `report`, `reporter` | What a box says, and when |
//! | `table` | The SQL that writes and reads it |
//! | `view`, `problem` | What the reports come to |
//! | `text`, `routes`, `page/` | Showing that |

mod problem;
mod report;
mod reporter;
mod routes;
mod runs;
mod table;
mod text;
mod view;

pub use reporter::Reporter;
pub use routes::serve;
pub use table::{StatusTable, create_sql};
pub use text::text;
pub use view::Fleet;
