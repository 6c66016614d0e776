//! Every scenario, in one binary so that it links once. Each module is one topic.

mod the_lab;
