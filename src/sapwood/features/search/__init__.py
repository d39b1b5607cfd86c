"""A search agent: its environment, its reward, and a teacher that rewrites its bad queries."""

PROVIDES = {
    "env": {"search": "env:SearchEnv"},
    "reward": {"search": "reward:Search"},
    "section": {"teacher": "config:TeacherConfig"},
}
