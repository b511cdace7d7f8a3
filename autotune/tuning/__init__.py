"""The stages of a study, and the stored plans that spare one."""
