//! The step from format 1, when it is cut short.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use super::site::Site;
use super::stories::ALL;

#[test]
fn every_archive_is_delivered_exactly_though_its_migration_is_killed_again_and_again() {
    for story in ALL {
        let mut site = Site::restore(story);
        let checkpoint = site.files.pipeline_dir().join("checkpoint");
        let recorded = fs::read(&checkpoint).ok();
        // Each start lives a little longer, until one has begun to write.
        for micros in (0..).map(|step| 200 * step * step) {
            site.plant.daemon.spawn(&[]);
            sleep(Duration::from_micros(micros));
            site.plant.daemon.kill();
            if fs::read(&checkpoint).ok() != recorded {
                break;
            }
        }
        site.assert_delivers_what_is_owed();
    }
}
