SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.daily_totals (
    at bigint NOT NULL,
    source text NOT NULL,
    team text NOT NULL,
    tier text NOT NULL,
    held double precision NOT NULL,
    borrowed double precision NOT NULL,
    measured double precision NOT NULL,
    used double precision NOT NULL
);
CREATE TABLE public.deadlines (
    key text NOT NULL,
    source text NOT NULL,
    at double precision NOT NULL,
    job text NOT NULL,
    sweep text,
    name text,
    team text NOT NULL,
    "user" text NOT NULL,
    tier text NOT NULL,
    submitted_at double precision NOT NULL,
    met integer NOT NULL,
    missed integer NOT NULL
);
CREATE TABLE public.decisions (
    key text NOT NULL,
    source text NOT NULL,
    at double precision NOT NULL,
    job text NOT NULL,
    team text NOT NULL,
    action text NOT NULL,
    kind text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE public.facts (
    name text NOT NULL,
    value json NOT NULL
);
CREATE TABLE public.fleet (
    at bigint NOT NULL,
    source text NOT NULL,
    seconds double precision NOT NULL,
    gpu_seconds double precision NOT NULL
);
CREATE TABLE public.guarantees (
    source text NOT NULL,
    at double precision NOT NULL,
    teams json NOT NULL
);
CREATE TABLE public.ledger_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.periods (
    source text NOT NULL,
    name text NOT NULL,
    date bigint NOT NULL,
    team text,
    reason text NOT NULL,
    gpus json NOT NULL,
    devices json NOT NULL,
    since double precision NOT NULL,
    until double precision NOT NULL
);
CREATE TABLE public.recent_totals (
    at bigint NOT NULL,
    source text NOT NULL,
    team text NOT NULL,
    tier text NOT NULL,
    held double precision NOT NULL,
    borrowed double precision NOT NULL,
    measured double precision NOT NULL,
    used double precision NOT NULL
);
CREATE TABLE public.reserved (
    at bigint NOT NULL,
    source text NOT NULL,
    reservation text NOT NULL,
    team text NOT NULL,
    model text NOT NULL,
    counted_until double precision NOT NULL,
    reserved double precision NOT NULL,
    unused double precision NOT NULL,
    lent double precision NOT NULL
);
CREATE TABLE public.runs (
    key text NOT NULL,
    source text NOT NULL,
    job text NOT NULL,
    kin text NOT NULL,
    team text NOT NULL,
    "user" text NOT NULL,
    tier text NOT NULL,
    gpus json NOT NULL,
    node text NOT NULL,
    attempt integer NOT NULL,
    checkpoint text NOT NULL,
    submitted_at double precision NOT NULL,
    waited double precision,
    started_at double precision NOT NULL,
    counted_until double precision NOT NULL,
    ended_at double precision,
    ending text,
    reason text,
    redone double precision NOT NULL,
    idle double precision NOT NULL,
    sweep text,
    name text,
    counted_from double precision,
    borrowed double precision,
    measured double precision,
    used double precision,
    time_limit double precision,
    deadline double precision,
    tier_changed_at double precision,
    escalate_to text,
    earlier_tier text,
    serving boolean,
    gpu_memory bigint,
    sweep_label text,
    cards json,
    shadow_tier text
);
CREATE TABLE public.shadow_verdicts (
    key text NOT NULL,
    source text NOT NULL,
    server text NOT NULL,
    kind text NOT NULL,
    subject text NOT NULL,
    job text NOT NULL,
    team text NOT NULL,
    "user" text NOT NULL,
    tier text NOT NULL,
    gpus json NOT NULL,
    reason text NOT NULL,
    cause text NOT NULL,
    checkpoint text NOT NULL,
    lost double precision NOT NULL,
    since double precision NOT NULL,
    until double precision NOT NULL
);
CREATE TABLE public.shadow_watches (
    key text NOT NULL,
    source text NOT NULL,
    server text NOT NULL,
    title text NOT NULL,
    judges_order boolean NOT NULL,
    measures_use boolean NOT NULL,
    since double precision NOT NULL,
    until double precision NOT NULL
);
CREATE TABLE public.stretches (
    run text NOT NULL,
    since double precision NOT NULL,
    until double precision NOT NULL,
    peak double precision NOT NULL
);
CREATE TABLE public.usage (
    at bigint NOT NULL,
    team text NOT NULL,
    "user" text NOT NULL,
    tier text NOT NULL,
    model text NOT NULL,
    held double precision NOT NULL,
    borrowed double precision NOT NULL,
    measured double precision NOT NULL,
    used double precision NOT NULL,
    redone double precision NOT NULL
);
COPY public.daily_totals (at, source, team, tier, held, borrowed, measured, used) FROM stdin;
1798675200	machine gpu-server /srv/giveway/state	research	standard	0.0117875337600708	0	0	0
1798675200	machine gpu-server /srv/giveway/state	vision	standard	1.2978522777557373	0	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	notebook	0.12711620330810547	0.12711620330810547	0	0
1798675200	machine gpu-server /srv/giveway/state	research	experiment	0.2784271240234375	0.2784271240234375	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	standard	0.029087543487548828	0	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	critical	0.3355693817138672	0	0	0
1750032000	a cluster	lab	standard	120	60	120	30
1750032000	a cluster	lab	critical	7080	3540	7080	1770
\.
COPY public.deadlines (key, source, at, job, sweep, name, team, "user", tier, submitted_at, met, missed) FROM stdin;
8 1798745709.574829 1798832109.5707998	machine gpu-server /srv/giveway/state	1798745709.605827	8	\N	\N	fraud	root	standard	1798745709.5748286	1	0
late	a cluster	1750078800	lab/serve	rates	n	lab	ann	critical	1750075200	0	1
\.
COPY public.decisions (key, source, at, job, team, action, kind, reason) FROM stdin;
56e22fc0ac88371b27c7cb1f	machine gpu-server /srv/giveway/state	1798745707.7493618	1	vision	start	admitted	within the guarantee of team vision
caae2f9f448ab4ef14db036c	machine gpu-server /srv/giveway/state	1798745708.036296	1	vision	close	exited	it exited with code 0
f3cd65c46f646882c57cfc55	machine gpu-server /srv/giveway/state	1798745708.109281	2	research	start	admitted	within the guarantee of team research
451b11cd69cafe276d9e3092	machine gpu-server /srv/giveway/state	1798745708.1330051	2	research	close	exited	it exited with code 3
c0e7e3419b109ce01e7d943c	machine gpu-server /srv/giveway/state	1798745708.1761742	3	vision	start	admitted	within the guarantee of team vision
280270895358523d83d74e61	machine gpu-server /srv/giveway/state	1798745709.1771445	3	vision	notice	time-limit	it reached its time limit of 1s
a7105da3ecdc0e7171ae7793	machine gpu-server /srv/giveway/state	1798745709.1771445	3	vision	stop	time-limit	it reached its time limit of 1s
3f58f1ee6322cc48ebfb9b07	machine gpu-server /srv/giveway/state	1798745709.1875026	3	vision	close	time-limit	it reached its time limit of 1s
13fa1586c2728381bf8a598b	machine gpu-server /srv/giveway/state	1798745709.3033404	4	fraud	wait	cards-closed	it does not fit with 1 GPU drained or failed
8afd0b749bb34cd2e047ce8b	machine gpu-server /srv/giveway/state	1798745709.3337207	4	fraud	start	admitted	on borrowed capacity
ab45e0de27164665169af719	machine gpu-server /srv/giveway/state	1798745709.3550673	4	fraud	stop	cancelled	cancelled by root
29181352e2ce9ca578b42b92	machine gpu-server /srv/giveway/state	1798745709.365644	4	fraud	close	cancelled	cancelled by root
f9facbe2e43df84e0fbd5aef	machine gpu-server /srv/giveway/state	1798745709.3726783	5	research	start	admitted	on borrowed capacity
3104ee08f2a7a927d5d72929	machine gpu-server /srv/giveway/state	1798745709.4083147	5	research	notice	preempted	giving way to job 6, which is protected
18c0fc2d0361bbeda535ec1e	machine gpu-server /srv/giveway/state	1798745709.4083147	6	fraud	wait	awaiting-release	it is next on its GPUs, and waits for job 5 to stop
8bf6dab4e1c346ff996b7f76	machine gpu-server /srv/giveway/state	1798745709.432417	5	research	stop	preempted	giving way to job 6, which is protected
9d4d86dfe48727329cafb591	machine gpu-server /srv/giveway/state	1798745709.4424148	5	research	requeue	preempted	giving way to job 6, which is protected
67b0a50d010dbc539ed129ea	machine gpu-server /srv/giveway/state	1798745709.4424148	6	fraud	start	admitted	protected: it is never preempted
73da04c7de4e922290b5864c	machine gpu-server /srv/giveway/state	1798745709.4424148	5	research	wait	no-room	it needs 4 GPUs, only 3 are free, and it is not allowed to preempt enough jobs
26569c3e9e886aaec5dce6f0	machine gpu-server /srv/giveway/state	1798745709.4828842	5	research	wait	cards-closed	it does not fit with 1 GPU drained or failed
d14a4acfb0b564046c10f3bb	machine gpu-server /srv/giveway/state	1798745709.5037851	7.1	root	queue	eligible	nothing holds it back, so it joins the queue
54bd740fc42e7458091f6eed	machine gpu-server /srv/giveway/state	1798745709.5037851	7.1	root	start	admitted	on borrowed capacity
0cfbdf2b6c139397bc310b81	machine gpu-server /srv/giveway/state	1798745709.5200956	7.1	root	close	exited	it exited with code 0
37806584b7ef243d067ee32f	machine gpu-server /srv/giveway/state	1798745709.5200956	7.2	root	queue	eligible	nothing holds it back, so it joins the queue
9da33e2a4da0a67129c5330e	machine gpu-server /srv/giveway/state	1798745709.5200956	7.2	root	start	admitted	on borrowed capacity
e5d3b1ac41be9415d8b37863	machine gpu-server /srv/giveway/state	1798745709.5349345	7.2	root	close	exited	it exited with code 1
102afd40d975296875202024	machine gpu-server /srv/giveway/state	1798745709.5349345	7	root	close	tasks-ended	its tasks have ended, and not all of them succeeded
bd889860136a157121a1e008	machine gpu-server /srv/giveway/state	1798745709.5767395	8	fraud	start	admitted	within the guarantee of team fraud
dd8aa5eeca353fe0de0d400e	machine gpu-server /srv/giveway/state	1798745709.6059618	8	fraud	close	exited	it exited with code 0
a6f76d70afb38268ba0f556e	machine gpu-server /srv/giveway/state	1798745709.6402395	9	root	wait	dependency	it waits for job 5 to succeed
c4ce709427922d94268ea5f1	machine gpu-server /srv/giveway/state	1798745709.6535537	9	root	wait	on-hold	root has put it on hold, until 'giveway release'
37224f3737e413af228493b4	machine gpu-server /srv/giveway/state	1798745709.6766515	10	root	wait	dependency	it waits for job 9 to end
0f37a4b752bc24201275382c	machine gpu-server /srv/giveway/state	1798745709.7307894	11	root	wait	not-before	it is to begin in 23011d 12h
\.
COPY public.facts (name, value) FROM stdin;
began machine gpu-server /srv/giveway/state	1798745707.6811213
prices	[{"default": 2.9}, "EUR"]
began one	1750075200
prices in shadow mode	[{"H100": 4, "A100": 1.5}, "$"]
began a cluster	1750075200
\.
COPY public.fleet (at, source, seconds, gpu_seconds) FROM stdin;
1798745400	machine gpu-server /srv/giveway/state	2.0967652797698975	8.38706111907959
1750075200	one	900	0
1750076100	one	900	0
1750077000	one	900	0
1750077900	one	900	0
1750078800	one	900	0
1750079700	one	900	0
1750080600	one	900	0
1750081500	one	900	0
1750082400	one	900	0
1750083300	one	900	0
1750084200	one	900	0
1750085100	one	900	0
1750086000	one	900	0
1750086900	one	900	0
1750087800	one	900	0
1750088700	one	900	0
1750089600	one	900	0
1750090500	one	900	0
1750091400	one	900	0
1750092300	one	900	0
1750093200	one	900	0
1750094100	one	900	0
1750095000	one	900	0
1750095900	one	900	0
1750104000	one	900	0
1750104900	one	900	0
1750105800	one	900	0
1750106700	one	900	0
1750107600	one	900	0
1750108500	one	900	0
1750109400	one	900	0
1750110300	one	900	0
1750111200	one	900	0
1750112100	one	900	0
1750113000	one	900	0
1750113900	one	900	0
1750114800	one	900	0
1750115700	one	900	0
1750116600	one	900	0
1750117500	one	900	0
1750118400	one	900	0
1750119300	one	900	0
1750120200	one	900	0
1750121100	one	900	0
1750122000	one	900	0
1750122900	one	900	0
1750123800	one	900	0
1750124700	one	900	0
1750125600	one	900	0
1750126500	one	900	0
1750127400	one	900	0
1750128300	one	900	0
1750129200	one	900	0
1750130100	one	900	0
1750131000	one	900	0
1750131900	one	900	0
1750132800	one	900	0
1750133700	one	900	0
1750134600	one	900	0
1750135500	one	900	0
1750136400	one	900	0
1750137300	one	900	0
1750138200	one	900	0
1750139100	one	900	0
1750140000	one	900	0
1750140900	one	900	0
1750141800	one	900	0
1750142700	one	900	0
1750143600	one	900	0
1750144500	one	900	0
1750145400	one	900	0
1750146300	one	900	0
1750147200	one	900	0
1750148100	one	900	0
1750149000	one	900	0
1750149900	one	900	0
1750150800	one	900	0
1750151700	one	900	0
1750152600	one	900	0
1750153500	one	900	0
1750154400	one	900	0
1750155300	one	900	0
1750156200	one	900	0
1750157100	one	900	0
1750158000	one	900	0
1750158900	one	900	0
1750159800	one	900	0
1750160700	one	900	0
1750075200	a cluster	900	7200
1750076100	a cluster	900	7200
1750077000	a cluster	900	7200
1750077900	a cluster	900	7200
\.
COPY public.guarantees (source, at, teams) FROM stdin;
machine gpu-server /srv/giveway/state	1798745707.6949184	{"fraud": 2000, "research": 2000, "vision": 1000}
shadow one	1750096800	{}
a cluster	1750075200	{"lab": 4000}
\.
COPY public.ledger_version (version_num) FROM stdin;
ledger0009
\.
COPY public.periods (source, name, date, team, reason, gpus, devices, since, until) FROM stdin;
a cluster	class	1750075200	lab	teaching	{"H100": 4000}	{"n0": [0, 1, 2, 3]}	1750075200	1750078800
\.
COPY public.recent_totals (at, source, team, tier, held, borrowed, measured, used) FROM stdin;
1798745400	machine gpu-server /srv/giveway/state	research	standard	0.0117875337600708	0	0	0
1798745400	machine gpu-server /srv/giveway/state	vision	standard	1.2978522777557373	0	0	0
1798745400	machine gpu-server /srv/giveway/state	fraud	notebook	0.12711620330810547	0.12711620330810547	0	0
1798745400	machine gpu-server /srv/giveway/state	research	experiment	0.2784271240234375	0.2784271240234375	0	0
1798745400	machine gpu-server /srv/giveway/state	fraud	standard	0.029087543487548828	0	0	0
1798745400	machine gpu-server /srv/giveway/state	fraud	critical	0.3355693817138672	0	0	0
1750075200	a cluster	lab	standard	120	60	120	30
1750075200	a cluster	lab	critical	1680	840	1680	420
1750076100	a cluster	lab	critical	1800	900	1800	450
1750077000	a cluster	lab	critical	1800	900	1800	450
1750077900	a cluster	lab	critical	1800	900	1800	450
1750078800	a cluster	lab	critical	0	0	0	0
\.
COPY public.reserved (at, source, reservation, team, model, counted_until, reserved, unused, lent) FROM stdin;
1750075200	a cluster	class	lab	H100	1750076100	3600	1800	900
1750076100	a cluster	class	lab	H100	1750077000	3600	1800	900
1750077000	a cluster	class	lab	H100	1750077900	3600	1800	900
1750077900	a cluster	class	lab	H100	1750078800	3600	1800	900
\.
COPY public.runs (key, source, job, kin, team, "user", tier, gpus, node, attempt, checkpoint, submitted_at, waited, started_at, counted_until, ended_at, ending, reason, redone, idle, sweep, name, counted_from, borrowed, measured, used, time_limit, deadline, tier_changed_at, escalate_to, earlier_tier, serving, gpu_memory, sweep_label, cards, shadow_tier) FROM stdin;
1 1 1798745707.749362	machine gpu-server /srv/giveway/state	1	root	vision	root	standard	{"virtual":1000}	gpu-server	1	never	1798745707.7396183	0.009743452072143555	1798745707.7493618	1798745708.0361075	1798745708.0361075	exited	it exited with code 0	0	0	\N	first	1798745707.7493618	0	0	0	86400	\N	\N	\N	\N	f	\N	\N	[0]	\N
2 1 1798745708.109281	machine gpu-server /srv/giveway/state	2	root	research	root	standard	{"virtual":500}	gpu-server	1	never	1798745708.1078222	0.001458883285522461	1798745708.109281	1798745708.1328561	1798745708.1328561	exited	it exited with code 3	0	0	\N	\N	1798745708.109281	0	0	0	86400	\N	\N	\N	\N	f	\N	\N	[0]	\N
3 1 1798745708.176174	machine gpu-server /srv/giveway/state	3	root	vision	root	standard	{"virtual":1000}	gpu-server	1	never	1798745708.1750846	0.0010895729064941406	1798745708.1761742	1798745709.1872807	1798745709.1872807	time-limit	it reached its time limit of 1s	0	0	\N	\N	1798745708.1761742	0	0	0	1	\N	\N	\N	\N	f	\N	\N	[0]	\N
4 1 1798745709.333721	machine gpu-server /srv/giveway/state	4	root	fraud	root	notebook	{"virtual":4000}	gpu-server	1	never	1798745709.301847	0.03187370300292969	1798745709.3337207	1798745709.3654997	1798745709.3654997	cancelled	cancelled by root	0	0	\N	\N	1798745709.3337207	0.03177905082702637	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0,1,2,3]	\N
5 1 1798745709.372678	machine gpu-server /srv/giveway/state	5	root	research	root	experiment	{"virtual":4000}	gpu-server	1	on-notice	1798745709.3717732	0.0009050369262695312	1798745709.3726783	1798745709.442285	1798745709.442285	preempted	giving way to job 6, which is protected	0	0	\N	\N	1798745709.3726783	0.06960678100585938	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0,1,2,3]	\N
7.1 1 1798745709.503785	machine gpu-server /srv/giveway/state	7.1	7.1	root	root	standard	{}	gpu-server	1	never	1798745709.5008848	0	1798745709.5037851	1798745709.5199118	1798745709.5199118	exited	it exited with code 0	0	0	7	\N	1798745709.5037851	0.016126632690429688	0	0	86400	\N	\N	\N	\N	f	\N	\N	[]	\N
7.2 1 1798745709.520096	machine gpu-server /srv/giveway/state	7.2	7.2	root	root	standard	{}	gpu-server	1	never	1798745709.5008848	0	1798745709.5200956	1798745709.5348105	1798745709.5348105	exited	it exited with code 1	0	0	7	\N	1798745709.5200956	0.014714956283569336	0	0	86400	\N	\N	\N	\N	f	\N	\N	[]	\N
8 1 1798745709.576740	machine gpu-server /srv/giveway/state	8	root	fraud	root	standard	{"virtual":1000}	gpu-server	1	never	1798745709.5748286	0.0019109249114990234	1798745709.5767395	1798745709.605827	1798745709.605827	exited	it exited with code 0	0	0	\N	\N	1798745709.5767395	0	0	0	600	1798832109.571	\N	critical	\N	f	\N	\N	[1]	\N
6 1 1798745709.442415	machine gpu-server /srv/giveway/state	6	root	fraud	root	critical	{"virtual":1000}	gpu-server	1	never	1798745709.4068856	0.035529136657714844	1798745709.4424148	1798745709.7779841	\N	\N	\N	0	0	\N	\N	1798745709.4424148	0	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0]	\N
a-pods-uid	a cluster	lab/serve	a-jobs-uid	lab	ann	critical	{"H100":2000}	n0	2	on-notice	1750071600	3540	1750075140	1750078800	1750078800	reclaimed	it was idle	60	1800	\N	serve	1750075200	1800	3600	900	7200	1750086000	1750075260	critical	standard	t	20480	rates	[0,1]	x
\.
COPY public.shadow_verdicts (key, source, server, kind, subject, job, team, "user", tier, gpus, reason, cause, checkpoint, lost, since, until) FROM stdin;
51c3604aea8f0359 2	one	51c3604aea8f0359	sooner	serving/rollout	serving/rollout	serving	ann	standard	{"H100":8000}	in place of lab/sweep			0	1750075200	1750082400
51c3604aea8f0359 3	one	51c3604aea8f0359	gave_way	lab/sweep	lab/sweep	lab	ann	standard	{"H100":8000}	giving way to job serving/rollout, which has a higher tier	a	never	10800	1750075200	1750082400
51c3604aea8f0359 4	one	51c3604aea8f0359	kept_waiting	lab/greedy	lab/greedy	lab	ann	standard	{"H100":4000}	team lab is at its limit			0	1750082400	1750096800
51c3604aea8f0359 5	one	51c3604aea8f0359	idle	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750082400	1750096800
1c13fd4658bfc124 2	one	1c13fd4658bfc124	idle	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750104000	1750140000
1c13fd4658bfc124 3	one	1c13fd4658bfc124	woke	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750140000	1750140000
\.
COPY public.shadow_watches (key, source, server, title, judges_order, measures_use, since, until) FROM stdin;
51c3604aea8f0359 1	one	51c3604aea8f0359	Cluster one	t	t	1750075200	1750096800
1c13fd4658bfc124 1	one	1c13fd4658bfc124	Cluster one	t	t	1750104000	1750161600
\.
COPY public.stretches (run, since, until, peak) FROM stdin;
a-pods-uid	1750075200	1750077000	90
a-pods-uid	1750077000	1750078800	0
\.
COPY public.usage (at, team, "user", tier, model, held, borrowed, measured, used, redone) FROM stdin;
1798745400	research	root	standard	virtual	0.0117875337600708	0	0	0	0
1798745400	vision	root	standard	virtual	1.2978522777557373	0	0	0	0
1798745400	fraud	root	notebook	virtual	0.12711620330810547	0.12711620330810547	0	0	0
1798745400	research	root	experiment	virtual	0.2784271240234375	0.2784271240234375	0	0	0
1798745400	fraud	root	standard	virtual	0.029087543487548828	0	0	0	0
1798745400	fraud	root	critical	virtual	0.3355693817138672	0	0	0	0
1750075200	lab	ann	standard	H100	120	60	120	30	0
1750075200	lab	ann	critical	H100	1680	840	1680	420	0
1750076100	lab	ann	critical	H100	1800	900	1800	450	0
1750077000	lab	ann	critical	H100	1800	900	1800	450	0
1750077900	lab	ann	critical	H100	1800	900	1800	450	0
1750078800	lab	ann	critical	H100	0	0	0	0	120
\.
ALTER TABLE ONLY public.daily_totals
    ADD CONSTRAINT daily_totals_pkey PRIMARY KEY (at, source, team, tier);
ALTER TABLE ONLY public.deadlines
    ADD CONSTRAINT deadlines_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.decisions
    ADD CONSTRAINT decisions_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.facts
    ADD CONSTRAINT facts_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.fleet
    ADD CONSTRAINT fleet_pkey PRIMARY KEY (at, source);
ALTER TABLE ONLY public.guarantees
    ADD CONSTRAINT guarantees_pkey PRIMARY KEY (source, at);
ALTER TABLE ONLY public.ledger_version
    ADD CONSTRAINT ledger_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.periods
    ADD CONSTRAINT periods_pkey PRIMARY KEY (source, name, date);
ALTER TABLE ONLY public.recent_totals
    ADD CONSTRAINT recent_totals_pkey PRIMARY KEY (at, source, team, tier);
ALTER TABLE ONLY public.reserved
    ADD CONSTRAINT reserved_pkey PRIMARY KEY (at, source, reservation, team, model);
ALTER TABLE ONLY public.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.shadow_verdicts
    ADD CONSTRAINT shadow_verdicts_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.shadow_watches
    ADD CONSTRAINT shadow_watches_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.stretches
    ADD CONSTRAINT stretches_pkey PRIMARY KEY (run, since);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (at, team, "user", tier, model);
CREATE INDEX ix_deadlines_at ON public.deadlines USING btree (at);
CREATE INDEX ix_decisions_at ON public.decisions USING btree (at);
CREATE INDEX ix_decisions_job ON public.decisions USING btree (job);
CREATE INDEX ix_periods_until ON public.periods USING btree (until);
CREATE INDEX ix_runs_ended_at ON public.runs USING btree (ended_at);
CREATE INDEX ix_runs_job ON public.runs USING btree (job);
CREATE INDEX ix_runs_kin ON public.runs USING btree (kin);
CREATE INDEX ix_runs_started_at ON public.runs USING btree (started_at);
CREATE INDEX ix_runs_that_waited ON public.runs USING btree (source, started_at) WHERE (waited >= (2)::double precision);
CREATE INDEX ix_shadow_verdicts_subject ON public.shadow_verdicts USING btree (subject);
CREATE INDEX ix_shadow_verdicts_until ON public.shadow_verdicts USING btree (until);
CREATE INDEX ix_shadow_watches_until ON public.shadow_watches USING btree (until);
CREATE INDEX ix_stretches_until ON public.stretches USING btree (until);
