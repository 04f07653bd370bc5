// Package cli is the ferry command, but for its signals and its drivers.
package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// An Env is what the command sees of its process.
type Env struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Getenv         func(string) string
	// Which of the streams are terminals.
	StdinTerminal, StdoutTerminal, StderrTerminal bool
}

// ProcessEnv returns the Env of this process.
func ProcessEnv() Env {
	isTerminal := func(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }
	return Env{
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Getenv: os.Getenv,
		StdinTerminal: isTerminal(os.Stdin), StdoutTerminal: isTerminal(os.Stdout), StderrTerminal: isTerminal(os.Stderr),
	}
}

// An app is one run of the command.
type app struct {
	Env
	console
	json   bool
	broker brokerFlags
	parsed bool // cobra has accepted the command line
}

// Run runs the command line args and returns its exit code. The end of ctx
// asks it to finish what it holds and stop. A read of Stdin that is still
// blocked then is left behind.
func Run(ctx context.Context, args []string, env Env) int {
	a := &app{Env: env, console: console{stderr: env.Stderr, terminal: env.StderrTerminal}}
	root := a.rootCommand()
	root.SetArgs(append([]string{}, args...)) // cobra takes nil for os.Args

	stopExplaining := a.explainSlowDrain(ctx)
	cmd, err := root.ExecuteContextC(ctx)
	stopExplaining()
	if err == nil {
		return ExitOK
	}
	if !a.parsed {
		err = usagef("%w", err)
	}
	return a.fail(cmd, err)
}

func (a *app) rootCommand() *cobra.Command {
	root := group("ferry", "Publish, consume and administer messages on RabbitMQ or a realm server")
	root.Long = root.Short + ".\n\nThe broker is --url, else FERRY_URL, else the one that \"ferry serve\" starts."
	root.Example = `  ferry serve &
  ferry publish --queue jobs hello
  ferry subscribe --queue jobs --count 1
  ferry inspect jobs --url amqp://guest:guest@localhost`
	root.Version = version()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		a.parsed = true
		return refuseEmptyFlags(cmd)
	}
	root.SetIn(a.Stdin)
	root.SetOut(a.Stdout)
	root.SetErr(a.Stderr)
	root.PersistentFlags().BoolVar(&a.json, "json", false, "write one JSON object a line")
	root.PersistentFlags().BoolVar(&a.quiet, "quiet", false, "leave out notes and progress, but not warnings")

	for _, cmd := range []*cobra.Command{
		a.publishCommand(), a.subscribeCommand(), a.callCommand(), a.inspectCommand(), a.dlqCommand(), a.benchCommand(),
	} {
		a.broker.register(cmd)
		cmd.PersistentFlags().Var(&a.broker.connectTimeout, "connect-timeout", "how long to keep trying to connect (default 5s)")
		root.AddCommand(cmd)
	}
	root.AddCommand(a.serveCommand(), a.realmCommand(), a.versionCommand(),
		&cobra.Command{Use: "exit-codes", Short: "What each exit code means", Long: exitCodeHelp})
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		requireSubcommand(completion)
	}
	return root
}

// group returns a command that only holds others.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short}
	cmd.AddCommand(commands...)
	requireSubcommand(cmd)
	return cmd
}

// requireSubcommand keeps cobra from answering a missing or misspelled
// subcommand with help and success.
func requireSubcommand(cmd *cobra.Command) {
	cmd.SuggestionsMinimumDistance = 2
	cmd.FParseErrWhitelist.UnknownFlags = true // they are the misspelled command's
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return fmt.Errorf("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
		}
		return fmt.Errorf("unknown command %q", args[0])
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cmd.SetOut(cmd.ErrOrStderr())
		_ = cmd.Help() // it has no error to give
		return withCode(ExitUsage, errReported)
	}
}

// explainSlowDrain says what is going on if the command outlasts ctx by long.
func (a *app) explainSlowDrain(ctx context.Context) (stop func()) {
	finished := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		select {
		case <-ctx.Done():
		case <-finished:
			return
		}
		select {
		case <-time.After(time.Second):
			a.notef("finishing what is under way; interrupt again to exit at once")
		case <-finished:
		}
	})
	return func() {
		close(finished)
		watching.Wait()
	}
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version", Args: noArguments,
		RunE: func(*cobra.Command, []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			return a.result(object{{"version", version()}, {"go", runtime.Version()}, {"platform", platform}},
				"ferry version %s (%s, %s)", version(), runtime.Version(), platform)
		},
	}
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
