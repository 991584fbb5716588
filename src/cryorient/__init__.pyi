from .cesped.entry import Entry as Entry
from .cesped.entry import read_entry as read_entry
from .errors import InputError as InputError
from .geometry import Poses as Poses
from .geometry import point_group as point_group
from .geometry import so3_grid as so3_grid
from .maps.volume import Map as Map
from .maps.volume import read_map as read_map
from .particles import Particles as Particles
from .particles import read_particles as read_particles
from .poses.estimator import Estimator as Estimator
from .poses.likelihood import LikelihoodEstimator as LikelihoodEstimator
from .poses.methods import load_estimator as load_estimator
from .workflows.demo import demo as demo
from .workflows.evaluation import benchmark as benchmark
from .workflows.evaluation import evaluate as evaluate
from .workflows.inspection import inspect as inspect
from .workflows.maps import fsc as fsc
from .workflows.maps import reconstruct as reconstruct
from .workflows.poses import predict as predict
from .workflows.poses import refine as refine
from .workflows.poses import train as train
from .workflows.scoring import score as score
from .workflows.simulation import simulate as simulate

__version__: str
from .workflows.classes import classify as classify
