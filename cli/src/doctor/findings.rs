//! What the doctor has found, with a fix for each fault.

use serde::Serialize;

use crate::table;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Worth knowing, but nothing is broken.
    Note,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    level: Level,
    topic: String,
    text: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, topic: &str, text: impl ToString) {
        self.0.push(Finding { level: Level::Ok, topic: topic.into(), text: text.to_string(), fix: None });
    }

    pub fn add(&mut self, level: Level, topic: &str, text: impl ToString, fix: impl ToString) {
        self.0.push(Finding {
            level,
            topic: topic.into(),
            text: text.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    pub fn is_ok(&self, topic: &str) -> bool {
        self.0.iter().any(|finding| finding.topic == topic && finding.level == Level::Ok)
    }

    pub fn passes(&self) -> bool {
        self.0.iter().all(|finding| finding.level != Level::Fail)
    }

    pub fn to_table(&self) -> String {
        let rows = self.0.iter().flat_map(|Finding { level, topic, text, fix }| {
            let first = vec![["ok", "note", "FAIL"][*level as usize].into(), topic.clone(), text.clone()];
            [first]
                .into_iter()
                .chain(fix.iter().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]))
        });
        table::render(&rows.collect::<Vec<_>>())
    }
}
