from testbed.fakes.cards import rig as rig
