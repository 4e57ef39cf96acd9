from tests.support.rigs import rig as rig
