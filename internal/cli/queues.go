package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
)

// takesQueue makes run the work of a command whose queue is --queue or else its
// first argument.
func takesQueue(cmd *cobra.Command, run func(ctx context.Context, queue string, rest []string) error) *cobra.Command {
	flag := cmd.Flags().StringP("queue", "q", "", "the queue's `NAME`, in place of the first argument")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *flag != "" {
			args = slices.Insert(args, 0, *flag)
		}
		switch {
		case len(args) == 0:
			return usagef("name the queue, as in \"%s jobs\"", cmd.CommandPath())
		case slices.Contains(args, ""):
			return usagef("an argument is empty")
		}
		return run(cmd.Context(), args[0], args[1:])
	}
	return cmd
}

func (a *app) inspectCommand() *cobra.Command {
	return takesQueue(&cobra.Command{
		Use:   "inspect QUEUE...",
		Short: "Count a queue's messages, consumers and dead letters",
		Long: `Count a queue's messages, consumers and dead letters.

The messages are those that are ready: neither with a consumer nor waiting for a
retry.`,
		Example: `  ferry inspect jobs emails
  ferry inspect --queue jobs --json | jq .dead_letters`,
	}, func(ctx context.Context, queue string, more []string) error {
		return a.withBroker(ctx, func(s session) error { return a.inspect(ctx, s, append([]string{queue}, more...)) })
	})
}

func (a *app) inspect(ctx context.Context, s session, queues []string) error {
	var rows []object
	var failures []error
	for _, queue := range queues {
		ctx, cancel := a.bounded(ctx)
		info, err := s.Admin().Inspect(ctx, queue)
		cancel()
		if err == nil {
			rows = append(rows, object{{"queue", queue}, {"messages", info.Messages}, {"consumers", info.Consumers}, {"dead_letters", info.DeadLetters}})
		} else if failures = append(failures, rewordNotFound(err, queue, s)); !errors.Is(err, messaging.ErrNotFound) {
			break
		}
	}
	return cmp.Or(a.table(rows), errors.Join(failures...))
}

func rewordNotFound(err error, queue string, s session) error {
	if errors.Is(err, messaging.ErrNotFound) {
		return withCode(ExitNotFound, fmt.Errorf("queue %q does not exist on %s", queue, s.address))
	}
	return err
}

func (a *app) dlqCommand() *cobra.Command {
	cmd := group("dlq", "List, replay or discard a queue's dead letters", a.dlqListCommand(),
		a.dlqRemoveCommand(&cobra.Command{
			Use:   "replay QUEUE [ID...]",
			Short: "Put dead letters back on their queue, as first attempts",
			Example: `  ferry dlq replay jobs
  ferry dlq replay jobs 7c9e6679-7425-40de-944b-e07fc1f90ae7`,
		}, removal{done: "replayed", run: messaging.Admin.Replay}),
		a.dlqRemoveCommand(&cobra.Command{
			Use:   "discard QUEUE (ID... | --all)",
			Short: "Delete dead letters for good",
			Example: `  ferry dlq discard jobs 7c9e6679-7425-40de-944b-e07fc1f90ae7
  ferry dlq discard jobs --all`,
		}, removal{done: "discarded", run: messaging.Admin.Discard, final: true}))
	cmd.Long = cmd.Short + `.

A dead letter is a message that its handler dropped, or that used up its
attempts. These commands take as long as they need, unless --timeout is given.`
	cmd.Example = `  ferry dlq list jobs
  ferry dlq replay jobs`
	return cmd
}

// withDeadLetters runs work, whose time grows with the number of dead letters.
func (a *app) withDeadLetters(ctx context.Context, queue string, work func(context.Context, messaging.Admin) error) error {
	const noLimit = 30 * 24 * time.Hour // a context without a deadline would get one
	return a.withBroker(ctx, func(s session) error {
		ctx, cancel := context.WithTimeout(ctx, cmp.Or(time.Duration(a.broker.timeout), noLimit))
		defer cancel()
		defer a.busy(fmt.Sprintf("going through the dead letters of %q", queue))()
		return rewordNotFound(work(ctx, s.Admin()), queue, s)
	})
}

func (a *app) dlqListCommand() *cobra.Command {
	var limit positiveInt
	cmd := &cobra.Command{
		Use: "list QUEUE", Aliases: []string{"ls"},
		Short: "Print dead letters, oldest first, and remove none",
		Example: `  ferry dlq list jobs --limit 10
  ferry dlq list jobs --json | jq -r .reason | sort | uniq -c`,
	}
	cmd.Flags().VarP(&limit, "limit", "n", "print no more than this many (default all)")
	return takesQueue(cmd, func(ctx context.Context, queue string, rest []string) error {
		if len(rest) > 0 {
			return usagef("name only one queue")
		}
		var letters []messaging.DeadLetter
		err := a.withDeadLetters(ctx, queue, func(ctx context.Context, admin messaging.Admin) (err error) {
			letters, err = admin.DeadLetters(ctx, queue, int(limit))
			return err
		})
		if err == nil && len(letters) == 0 {
			a.notef("queue %q has no dead letters", queue)
		}
		return cmp.Or(a.printDeadLetters(letters), err)
	})
}

func (a *app) printDeadLetters(letters []messaging.DeadLetter) error {
	render := view.readable
	if a.json {
		render = view.jsonLine
	}
	for _, l := range letters {
		details := object{{"from", l.From}, {"attempts", l.Attempts}, {"at", l.At.UTC()}, {"reason", l.Reason}}
		if err := a.write(render(view{l.Message, details})); err != nil {
			return err
		}
	}
	return nil
}

// A removal is a way to take dead letters off their list.
type removal struct {
	done  string
	run   func(admin messaging.Admin, ctx context.Context, queue string, ids ...string) (int, error)
	final bool // so that "all" has to be said
}

func (a *app) dlqRemoveCommand(cmd *cobra.Command, r removal) *cobra.Command {
	all := cmd.Flags().Bool("all", false, "take every dead letter of the queue")
	return takesQueue(cmd, func(ctx context.Context, queue string, ids []string) error {
		switch {
		case *all && len(ids) > 0:
			return usagef("give IDs or --all, not both")
		case r.final && !*all && len(ids) == 0:
			return usagef("this cannot be undone, so give the dead letters' IDs, or --all for every one")
		}
		slices.Sort(ids)
		ids = slices.Compact(ids)
		n := 0
		err := a.withDeadLetters(ctx, queue, func(ctx context.Context, admin messaging.Admin) (err error) {
			n, err = r.run(admin, ctx, queue, ids...)
			if err != nil && (n > 0 || ctx.Err() != nil) {
				return explain(err, fmt.Sprintf("at least %d were %s; \"ferry dlq list\" shows what is left", n, r.done))
			}
			return err
		})
		if err != nil {
			return err
		}
		err = a.result(object{{"queue", queue}, {r.done, n}}, "%s %s of queue %q", r.done, plural(n, "dead letter"), queue)
		if err == nil && n < len(ids) {
			return withCode(ExitNotFound, fmt.Errorf("%s matched no dead letter; \"ferry dlq list\" shows those that there are", plural(len(ids)-n, "ID")))
		}
		return err
	})
}
