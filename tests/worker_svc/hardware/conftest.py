from tests.support.fakes.cards import rig as rig
