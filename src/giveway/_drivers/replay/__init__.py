"""This driver replays a history of jobs through a scheduler, on a simulated clock.

A replay goes through the modules in this order:

    fitting       turns what each past job had into a request that the fleet can hold
    defaults      fills in the teams, tiers and checkpoint modes that the history lacks
    reservations  puts the policy's reservations on the history's clock
    scenario      puts the jobs, the fleet and the policy together
    shares        sizes the jobs' shares of a card by their GPU memory
    simulation    runs a scheduler over the scenario, with a sim_job for each job and, if there are
                  reservations, a calendar_watch. A use_feed tells the engine how busy jobs are
    run_log       writes every run as CSV
    outcome       sums up what happened to the jobs, in a replay or in reality
    metrics       turns an outcome into the figures of a report, and calendar_metrics and
                  idle_metrics add to them
"""
