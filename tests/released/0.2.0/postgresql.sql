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
1798675200	machine gpu-server /srv/giveway/state	research	standard	0.01952672004699707	0	0	0
1798675200	machine gpu-server /srv/giveway/state	vision	standard	1.3394207954406738	0	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	notebook	0.22303199768066406	0.22303199768066406	0	0
1798675200	machine gpu-server /srv/giveway/state	research	experiment	0.3649110794067383	0.3649110794067383	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	standard	0.035933494567871094	0	0	0
1798675200	machine gpu-server /srv/giveway/state	fraud	critical	0.45320916175842285	0	0	0
1750032000	a cluster	lab	standard	120	60	120	30
1750032000	a cluster	lab	critical	7080	3540	7080	1770
\.
COPY public.deadlines (key, source, at, job, sweep, name, team, "user", tier, submitted_at, met, missed) FROM stdin;
8 1798739297.186668 1798825697.1818943	machine gpu-server /srv/giveway/state	1798739297.2248557	8	\N	\N	fraud	root	standard	1798739297.1866684	1	0
late	a cluster	1750078800	lab/serve	rates	n	lab	ann	critical	1750075200	0	1
\.
COPY public.decisions (key, source, at, job, team, action, kind, reason) FROM stdin;
f8337f7d0779df6b55472e38	machine gpu-server /srv/giveway/state	1798739294.890615	1	vision	start	admitted	within the guarantee of team vision
5f0572f3c6bdae56c46efb51	machine gpu-server /srv/giveway/state	1798739295.1935387	1	vision	close	exited	it exited with code 0
a1c88b94297cbcec770daab9	machine gpu-server /srv/giveway/state	1798739295.3453984	2	research	start	admitted	within the guarantee of team research
1bb754c0d49ec9097b8b1583	machine gpu-server /srv/giveway/state	1798739295.3846042	2	research	close	exited	it exited with code 3
7e7e65564ec64c56a12a6c84	machine gpu-server /srv/giveway/state	1798739295.4941475	3	vision	start	admitted	within the guarantee of team vision
124abb7e7e8235d24921e167	machine gpu-server /srv/giveway/state	1798739296.4953535	3	vision	notice	time-limit	it reached its time limit of 1s
b58ce52605f7b1f60974f25e	machine gpu-server /srv/giveway/state	1798739296.4953535	3	vision	stop	time-limit	it reached its time limit of 1s
21ae34f48b3e523dc2b7c23d	machine gpu-server /srv/giveway/state	1798739296.531029	3	vision	close	time-limit	it reached its time limit of 1s
81f8edde52c6338e25a20381	machine gpu-server /srv/giveway/state	1798739296.6935952	4	fraud	wait	cards-closed	it does not fit with 1 GPU drained or failed
a987ffe142d61a54bab903d3	machine gpu-server /srv/giveway/state	1798739296.8004556	4	fraud	start	admitted	on borrowed capacity
e3de54d2abc8521186d44166	machine gpu-server /srv/giveway/state	1798739296.8406417	4	fraud	stop	cancelled	cancelled by root
6ec954788c4d81b600aaea7f	machine gpu-server /srv/giveway/state	1798739296.8563592	4	fraud	close	cancelled	cancelled by root
8751eae2f6a2fcf030429e26	machine gpu-server /srv/giveway/state	1798739296.8675532	5	research	start	admitted	on borrowed capacity
57a2514a9c19aaedef0f6fc1	machine gpu-server /srv/giveway/state	1798739296.9134347	5	research	notice	preempted	giving way to job 6, which is protected
589720ea3c74081753b8f370	machine gpu-server /srv/giveway/state	1798739296.9134347	6	fraud	wait	awaiting-release	it is next on its GPUs, and waits for job 5 to stop
2eaa04f4da9fe356038a722b	machine gpu-server /srv/giveway/state	1798739296.9589684	5	research	requeue	preempted	giving way to job 6, which is protected
25ed2d34511720b9489e3ea2	machine gpu-server /srv/giveway/state	1798739296.9589684	6	fraud	start	admitted	protected: it is never preempted
370a8b4e123759b95f5642f1	machine gpu-server /srv/giveway/state	1798739296.9589684	5	research	wait	no-room	it needs 4 GPUs, only 3 are free, and it is not allowed to preempt enough jobs
d8d565939ba561bb1a9579c7	machine gpu-server /srv/giveway/state	1798739297.0339	5	research	wait	cards-closed	it does not fit with 1 GPU drained or failed
614c94cb7231d2588c2df2ee	machine gpu-server /srv/giveway/state	1798739297.088878	7.1	root	queue	eligible	nothing holds it back, so it joins the queue
e2bea389785f6a1e4e7c1047	machine gpu-server /srv/giveway/state	1798739297.088878	7.1	root	start	admitted	on borrowed capacity
c94010558f550077760bd394	machine gpu-server /srv/giveway/state	1798739297.1223512	7.1	root	close	exited	it exited with code 0
07fc73fc05dc451176b2dd69	machine gpu-server /srv/giveway/state	1798739297.1223512	7.2	root	queue	eligible	nothing holds it back, so it joins the queue
6bf8cd6e07cf02b0f08ba409	machine gpu-server /srv/giveway/state	1798739297.1223512	7.2	root	start	admitted	on borrowed capacity
8e11d8124272a5ea45d6beb5	machine gpu-server /srv/giveway/state	1798739297.146421	7.2	root	close	exited	it exited with code 1
379f48f3d35da49b572a4917	machine gpu-server /srv/giveway/state	1798739297.146421	7	root	close	tasks-ended	its tasks have ended, and not all of them succeeded
ecf10e6bb63492b372bef7b0	machine gpu-server /srv/giveway/state	1798739297.1889222	8	fraud	start	admitted	within the guarantee of team fraud
5d01aa8229bd817bdc65c96a	machine gpu-server /srv/giveway/state	1798739297.2250533	8	fraud	close	exited	it exited with code 0
c0f168eba4e2ad4619ebbd44	machine gpu-server /srv/giveway/state	1798739297.2488737	9	root	wait	dependency	it waits for job 5 to succeed
faf536e8be54864f43ffb37f	machine gpu-server /srv/giveway/state	1798739297.2654471	9	root	wait	on-hold	root has put it on hold, until 'giveway release'
f2eb41ed4872e2bec789edc1	machine gpu-server /srv/giveway/state	1798739297.2925987	10	root	wait	dependency	it waits for job 9 to end
e86c3b704b9be3b115299669	machine gpu-server /srv/giveway/state	1798739297.3381639	11	root	wait	not-before	it is to begin in 23011d 14h
\.
COPY public.facts (name, value) FROM stdin;
began machine gpu-server /srv/giveway/state	1798739294.820249
prices	[{"default": 2.9}, "EUR"]
began one	1750075200
prices in shadow mode	[{"H100": 4, "A100": 1.5}, "$"]
began a cluster	1750075200
\.
COPY public.fleet (at, source, seconds, gpu_seconds) FROM stdin;
1798739100	machine gpu-server /srv/giveway/state	2.5917844772338867	10.367137908935547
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
machine gpu-server /srv/giveway/state	1798739294.8403032	{"fraud": 2000, "research": 2000, "vision": 1000}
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
1798739100	machine gpu-server /srv/giveway/state	research	standard	0.01952672004699707	0	0	0
1798739100	machine gpu-server /srv/giveway/state	vision	standard	1.3394207954406738	0	0	0
1798739100	machine gpu-server /srv/giveway/state	fraud	notebook	0.22303199768066406	0.22303199768066406	0	0
1798739100	machine gpu-server /srv/giveway/state	research	experiment	0.3649110794067383	0.3649110794067383	0	0
1798739100	machine gpu-server /srv/giveway/state	fraud	standard	0.035933494567871094	0	0	0
1798739100	machine gpu-server /srv/giveway/state	fraud	critical	0.45320916175842285	0	0	0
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
1 1 1798739294.890615	machine gpu-server /srv/giveway/state	1	root	vision	root	standard	{"virtual":1000}	gpu-server	1	never	1798739294.8831031	0.00751185417175293	1798739294.890615	1798739295.193324	1798739295.193324	exited	it exited with code 0	0	0	\N	first	1798739294.890615	0	0	0	86400	\N	\N	\N	\N	f	\N	\N	[0]	\N
2 1 1798739295.345398	machine gpu-server /srv/giveway/state	2	root	research	root	standard	{"virtual":500}	gpu-server	1	never	1798739295.3400443	0.005354166030883789	1798739295.3453984	1798739295.3844519	1798739295.3844519	exited	it exited with code 3	0	0	\N	\N	1798739295.3453984	0	0	0	86400	\N	\N	\N	\N	f	\N	\N	[0]	\N
3 1 1798739295.494148	machine gpu-server /srv/giveway/state	3	root	vision	root	standard	{"virtual":1000}	gpu-server	1	never	1798739295.490662	0.003485441207885742	1798739295.4941475	1798739296.5308592	1798739296.5308592	time-limit	it reached its time limit of 1s	0	0	\N	\N	1798739295.4941475	0	0	0	1	\N	\N	\N	\N	f	\N	\N	[0]	\N
4 1 1798739296.800456	machine gpu-server /srv/giveway/state	4	root	fraud	root	notebook	{"virtual":4000}	gpu-server	1	never	1798739296.6858912	0.11456441879272461	1798739296.8004556	1798739296.8562136	1798739296.8562136	cancelled	cancelled by root	0	0	\N	\N	1798739296.8004556	0.055757999420166016	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0,1,2,3]	\N
5 1 1798739296.867553	machine gpu-server /srv/giveway/state	5	root	research	root	experiment	{"virtual":4000}	gpu-server	1	on-notice	1798739296.8664312	0.0011219978332519531	1798739296.8675532	1798739296.958781	1798739296.958781	preempted	giving way to job 6, which is protected	0	0	\N	\N	1798739296.8675532	0.09122776985168457	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0,1,2,3]	\N
7.1 1 1798739297.088878	machine gpu-server /srv/giveway/state	7.1	7.1	root	root	standard	{}	gpu-server	1	never	1798739297.0599165	0	1798739297.088878	1798739297.122135	1798739297.122135	exited	it exited with code 0	0	0	7	\N	1798739297.088878	0.03325700759887695	0	0	86400	\N	\N	\N	\N	f	\N	\N	[]	\N
7.2 1 1798739297.122351	machine gpu-server /srv/giveway/state	7.2	7.2	root	root	standard	{}	gpu-server	1	never	1798739297.0599165	0	1798739297.1223512	1798739297.146228	1798739297.146228	exited	it exited with code 1	0	0	7	\N	1798739297.1223512	0.02387690544128418	0	0	86400	\N	\N	\N	\N	f	\N	\N	[]	\N
8 1 1798739297.188922	machine gpu-server /srv/giveway/state	8	root	fraud	root	standard	{"virtual":1000}	gpu-server	1	never	1798739297.1866684	0.0022537708282470703	1798739297.1889222	1798739297.2248557	1798739297.2248557	exited	it exited with code 0	0	0	\N	\N	1798739297.1889222	0	0	0	600	1798825697.182	\N	critical	\N	f	\N	\N	[1]	\N
6 1 1798739296.958968	machine gpu-server /srv/giveway/state	6	root	fraud	root	critical	{"virtual":1000}	gpu-server	1	never	1798739296.9114552	0.04751324653625488	1798739296.9589684	1798739297.4121776	\N	\N	\N	0	0	\N	\N	1798739296.9589684	0	0	0	\N	\N	\N	\N	\N	f	\N	\N	[0]	\N
a-pods-uid	a cluster	lab/serve	a-jobs-uid	lab	ann	critical	{"H100":2000}	n0	2	on-notice	1750071600	3540	1750075140	1750078800	1750078800	reclaimed	it was idle	60	1800	\N	serve	1750075200	1800	3600	900	7200	1750086000	1750075260	critical	standard	t	20480	rates	[0,1]	x
\.
COPY public.shadow_verdicts (key, source, server, kind, subject, job, team, "user", tier, gpus, reason, cause, checkpoint, lost, since, until) FROM stdin;
b03d0385663e622a 2	one	b03d0385663e622a	sooner	serving/rollout	serving/rollout	serving	ann	standard	{"H100":8000}	in place of lab/sweep			0	1750075200	1750082400
b03d0385663e622a 3	one	b03d0385663e622a	gave_way	lab/sweep	lab/sweep	lab	ann	standard	{"H100":8000}	giving way to job serving/rollout, which has a higher tier	a	never	10800	1750075200	1750082400
b03d0385663e622a 4	one	b03d0385663e622a	kept_waiting	lab/greedy	lab/greedy	lab	ann	standard	{"H100":4000}	team lab is at its limit			0	1750082400	1750096800
b03d0385663e622a 5	one	b03d0385663e622a	idle	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750082400	1750096800
f3fa09e7a4ba186a 2	one	f3fa09e7a4ba186a	idle	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750104000	1750140000
f3fa09e7a4ba186a 3	one	f3fa09e7a4ba186a	woke	vision/notebook	vision/notebook	vision	ann	standard	{"A100":2000}	a reason			0	1750140000	1750140000
\.
COPY public.shadow_watches (key, source, server, title, judges_order, measures_use, since, until) FROM stdin;
b03d0385663e622a 1	one	b03d0385663e622a	Cluster one	t	t	1750075200	1750096800
f3fa09e7a4ba186a 1	one	f3fa09e7a4ba186a	Cluster one	t	t	1750104000	1750161600
\.
COPY public.stretches (run, since, until, peak) FROM stdin;
a-pods-uid	1750075200	1750077000	90
a-pods-uid	1750077000	1750078800	0
\.
COPY public.usage (at, team, "user", tier, model, held, borrowed, measured, used, redone) FROM stdin;
1798739100	research	root	standard	virtual	0.01952672004699707	0	0	0	0
1798739100	vision	root	standard	virtual	1.3394207954406738	0	0	0	0
1798739100	fraud	root	notebook	virtual	0.22303199768066406	0.22303199768066406	0	0	0
1798739100	research	root	experiment	virtual	0.3649110794067383	0.3649110794067383	0	0	0
1798739100	fraud	root	standard	virtual	0.035933494567871094	0	0	0	0
1798739100	fraud	root	critical	virtual	0.45320916175842285	0	0	0	0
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
