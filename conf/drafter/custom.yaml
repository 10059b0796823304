# Your own drafter: drafter=custom drafter._target_=module.Class
_target_: ???
