//! Every value measured, as kept in `results.json`. There, null stands for "never".

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use extip_lab::{Value, extip_binary, json};

use super::figures::figure;
use crate::session::NEVER;

pub struct Results {
    path: PathBuf,
    pub machine: String,
    /// By figure and subject.
    series: BTreeMap<(String, String), Series>,
    /// Those that this run has measured, and so no longer have the saved values.
    renewed: BTreeSet<(String, String)>,
}

#[derive(Default)]
pub struct Series {
    pub values: Vec<f64>,
    pub remark: String,
}

impl Results {
    pub fn load(directory: &Path) -> Self {
        fs::create_dir_all(directory).unwrap_or_else(|error| panic!("{}: {error}", directory.display()));
        let path = directory.join("results.json");
        let saved: Value = fs::read_to_string(&path).map_or(Value::Null, |text| {
            text.parse().unwrap_or_else(|error| panic!("{} is damaged ({error}); remove it", path.display()))
        });
        let series = saved["figures"].as_array().into_iter().flatten().map(|entry| {
            let values = entry["values"].as_array().into_iter().flatten().map(number).collect();
            (key(entry), Series { values, remark: text(&entry["remark"]) })
        });
        Self { path, machine: text(&saved["machine"]), series: series.collect(), renewed: BTreeSet::new() }
    }

    pub fn describe_machine(&mut self) {
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let programs = [extip_binary(), Path::new("kube-apiserver"), Path::new("keepalived")];
        let versions: Vec<_> = programs.into_iter().filter_map(version).collect();
        let model = model.unwrap_or(std::env::consts::ARCH);
        self.machine = format!("{cores} cores of {model}, Linux {}; {}", kernel.trim(), versions.join(", "));
    }

    /// Takes one line of a job.
    pub fn add(&mut self, line: &Value) {
        let series = self.series.entry(key(line)).or_default();
        if self.renewed.insert(key(line)) {
            *series = Series::default();
        }
        match line["remark"].as_str() {
            Some(remark) => series.remark = remark.to_owned(),
            None => series.values.push(number(&line["value"])),
        }
    }

    pub fn get(&self, figure: &str, subject: &str) -> Option<&Series> {
        self.series.get(&(figure.to_owned(), subject.to_owned())).filter(|series| !series.values.is_empty())
    }

    pub fn subjects(&self, figure: &str) -> Vec<(&str, &Series)> {
        let measured = self.series.iter().filter(|((name, _), series)| name == figure && !series.values.is_empty());
        measured.map(|((_, subject), series)| (subject.as_str(), series)).collect()
    }

    pub fn save(&self) {
        let measured = self.series.iter().filter(|(_, series)| !series.values.is_empty());
        let figures = measured.map(|((name, subject), series)| {
            let targets = figure(name).into_iter().flat_map(|figure| figure.targets);
            let verdicts = targets.filter_map(|target| target.judge(self, name, subject));
            json!({
                "figure": name, "subject": subject, "unit": figure(name).map(|figure| figure.unit),
                "median": series.median(), "worst": series.worst(), "values": series.values, "remark": series.remark,
                "targets": verdicts.map(|(target, met)| json!({ "target": target, "met": met })).collect::<Value>(),
            })
        });
        let saved = json!({ "machine": self.machine, "figures": figures.collect::<Value>() });
        let draft = self.path.with_extension("new");
        fs::write(&draft, format!("{saved:#}\n")).and_then(|()| fs::rename(draft, &self.path)).expect("results.json");
    }
}

impl Series {
    pub fn median(&self) -> f64 {
        let mut sorted = self.values.clone();
        sorted.sort_by(f64::total_cmp);
        f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
    }

    /// Less is better in every figure.
    pub fn worst(&self) -> f64 {
        self.values.iter().copied().fold(f64::MIN, f64::max)
    }
}

fn version(program: &Path) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat()).ok()?;
    Some(said.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
}

fn key(entry: &Value) -> (String, String) {
    (text(&entry["figure"]), text(&entry["subject"]))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(NEVER)
}
