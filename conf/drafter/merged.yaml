# Add sources with +drafter@drafter.sources.NAME=OPTION; experiment/merged.yaml does it in YAML.
_target_: specpipe.drafter.Merged
memory: run
sources: {}
